"""Parses a person, or cuts out a lay-flat garment, by prompting a segmenter with points that the pose places.

The segmenter answers each prompt with three masks, such as a print, the shirt and the whole person. The pose also
tells which of them is meant. The places and thresholds were chosen on VITON-HD's training photos.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from mmvto_fast.annotation.models import Candidate, Points, Prompter
from mmvto_fast.data.preprocess.framing import Box
from mmvto_fast.data.preprocess.masks import border, dilated
from mmvto_fast.data.preprocess.photos import TORSO_PROPORTIONS, Joint, Keypoints, Labels, Mask

# CIHP's labels. Which arm, leg or shoe is whose does not matter to us.
HAIR, UPPER, DRESS, PANTS, NECK, FACE, ARM, LEG, SHOE = 2, 5, 6, 9, 10, 13, 14, 16, 18
LEAST_SCORE = 0.6  # of a garment's mask
_ARMS = (
    (Joint.RIGHT_SHOULDER, Joint.RIGHT_ELBOW, Joint.RIGHT_WRIST),
    (Joint.LEFT_SHOULDER, Joint.LEFT_ELBOW, Joint.LEFT_WRIST),
)
_LEGS = (Joint.RIGHT_HIP, Joint.RIGHT_KNEE, Joint.RIGHT_ANKLE), (Joint.LEFT_HIP, Joint.LEFT_KNEE, Joint.LEFT_ANKLE)
_WORKING_SIDE = 1024  # the segmenter sees no more
_MOST_BORDER, _LEAST_AGREEMENT = 0.4, 0.9  # a mask on more of the border is the backdrop's
_FRINGE = 0.005  # of the photo's side
_AS_GOOD = 0.15  # a score this near to the best
_ABSENT = -32.0  # a logit


class Unsure(ValueError):
    """Why a photo was not annotated."""


class _Body:
    """Places on a person, and the segmenter's answers about them."""

    def __init__(self, prompter: Prompter, keypoints: Keypoints) -> None:
        self.prompter, self.points, self.size = prompter, keypoints, np.array(prompter.size)
        right, left, self.nose = keypoints[[Joint.RIGHT_SHOULDER, Joint.LEFT_SHOULDER, Joint.NOSE]]
        if np.isnan([right, left]).any():
            raise Unsure("the pose lacks a shoulder, and the prompts are placed from both")
        self.neck, self.across = (right + left) / 2, (left - right) / 2
        hips = keypoints[[Joint.RIGHT_HIP, Joint.LEFT_HIP]]
        spans = np.hypot(*np.array([left - right, self.nose - self.neck]).T) * TORSO_PROPORTIONS
        self.down = np.array([0, np.nanmax(spans)]) if np.isnan(hips).all() else np.nanmean(hips, 0) - self.neck

    def at(self, *places: tuple[float, float]) -> Points:
        """Each is how far down from the neck to the hips, and how far from the middle to the left shoulder."""
        return self.visible([self.neck + down * self.down + side * self.across for down, side in places])

    def along(self, limbs: Sequence[Sequence[Joint]], share: float) -> Points:
        """On each forearm or shin, this far from its upper joint to its lower."""
        return self.visible([self.points[a] + share * (self.points[b] - self.points[a]) for _, a, b in limbs])

    def visible(self, points: Any) -> Points:
        points = np.reshape(points, (-1, 2)).astype(np.float32)
        return points[((points >= 0) & (points < self.size)).all(1)]

    def share_on(self, logits: Tensor, points: Points) -> float:
        return float(self.holds(logits, points).mean()) if len(points) else 0.0

    def holds(self, logits: Tensor, points: Points) -> Mask:
        columns, rows = (points / self.size * logits.shape[::-1]).astype(int).T
        return logits.numpy()[rows, columns] > 0

    def segment(self, on: Points, off: Points, never: Points) -> tuple[Tensor, float]:
        """The surest mask that holds what is `on` and none of `never`, and its score less what it gets wrong."""
        if not len(on):
            return torch.full((1, 1), _ABSENT), 0.0
        judged = []
        for logits, score in self.prompter.candidates(on, list(off)):
            wrong = (1 - self.share_on(logits, on) + self.share_on(logits, off)) / 2 + self.holds(logits, never).any()
            judged.append((logits, score - wrong))
        return max(judged, key=lambda each: each[1])


def parse_person(prompter: Prompter, keypoints: Keypoints, kinds: Collection[str] = ()) -> Labels:
    """A CIHP parse map. Garments of the `kinds` are known to be worn; otherwise it tells a dress by itself."""
    body = _Body(prompter, keypoints)
    face = body.visible(keypoints[[Joint.NOSE, Joint.RIGHT_EYE, Joint.LEFT_EYE]])
    chest = body.at((0.3, 0), (0.42, -0.4), (0.42, 0.4), (0.55, 0))
    hands, reach = body.along(_ARMS, 1.15), (0.985 * body.size[1] - body.neck[1]) / max(1, body.down[1])
    # As far down as the photo goes.
    lap = body.at(*((min(down, reach), side) for down in (1.08, 1.3) for side in (-0.4, 0.4)))
    layers = {}
    crown = body.visible([body.nose + 0.62 * (body.nose - body.neck)])
    everywhere = body.visible([*face[:1], *crown, *chest, *lap, *hands, *body.along(_ARMS, 0), *body.along(_LEGS, 0.5)])
    outlines = [
        logits for logits, _ in prompter.candidates(everywhere) if border(logits.numpy() > 0).mean() < _MOST_BORDER
    ]
    if not outlines or not len(chest):
        raise Unsure("the segmenter finds no person where the pose is")
    person = max(outlines, key=lambda logits: (logits > 0).sum())

    arms = [
        body.segment(body.visible([*body.along([arm], 0.95), *body.along([arm], 1.15)]), chest[:1], face)
        for arm in _ARMS
    ]
    bare = [logits for logits, score in arms if score > LEAST_SCORE and body.share_on(logits, chest) <= 0.5]

    def uncovered(points: Points) -> Points:
        return points[np.all([np.ones(len(points), bool), *(~body.holds(arm, points) for arm in bare)], 0)]

    chest, lap = uncovered(chest), uncovered(lap)
    bottom, bottom_score = body.segment(lap[-2:], body.visible([*chest[:2], *hands]), body.visible([*face, *chest[:1]]))
    # A long top, or one below crossed arms, needs points down to the waist.
    waist = uncovered(body.at((0.72, -0.3), (0.72, 0.3)))
    off = body.visible([*face[:1], *lap[-2:], *hands])
    shoulders = body.at((0.06, -0.85), (0.06, 0.85))
    prompts = chest, body.visible([*chest, *shoulders]), body.visible([*chest, *waist, *shoulders])
    tops = [body.segment(on, off, face) for on in prompts]
    top, top_score = max(tops, key=lambda each: each[1])
    # Where top and bottom look alike, the longer top is the safer guess.
    alike = [logits for logits, score in tops if score > top_score - _AS_GOOD and not body.share_on(logits, lap)]
    top = torch.stack([top, *alike]).amax(0)
    is_dress = "full" in kinds and not {"upper", "lower"} & {*kinds}
    if is_dress or (not kinds and bottom_score < LEAST_SCORE and body.share_on(top, lap) == 1):
        layers[DRESS], top_score = body.segment(body.visible([*chest, *lap]), body.visible([*face[:1], *hands]), face)
    else:
        layers[UPPER] = top
        if bottom_score > LEAST_SCORE:
            layers[PANTS] = bottom
        elif "lower" in kinds:
            raise Unsure("the segmenter finds no lower garment apart from the top")
    if top_score < LEAST_SCORE:
        raise Unsure(f"the segmenter is not sure of the garment on the chest (score {top_score:.2f})")

    # Hair is above the brow, and beyond the ears.
    ears = keypoints[[Joint.RIGHT_EAR, Joint.LEFT_EAR]]
    places = body.visible([*crown, *(ears + 0.25 * (ears - ears[::-1]))])
    locks = [
        body.segment(place[None], body.visible([*face[:1], *chest[-1:]]), body.visible([*chest[-1:], *face[:1]]))
        for place in places[body.holds(person, places)]
    ]
    if hair := [
        logits for logits, score in locks if score > LEAST_SCORE and (logits > 0).sum() < (person > 0).sum() / 3
    ]:
        layers[HAIR] = torch.stack(hair).amax(0)
    feet = [body.segment(body.along([leg], 1.15), body.along([leg], 0.5), lap) for leg in _LEGS]
    for label, parts in ((ARM, bare), (SHOE, [logits for logits, score in feet if score > LEAST_SCORE])):
        if parts:
            layers[label] = torch.stack(parts).amax(0)
    return _labelled(body, person, layers)


def _labelled(body: _Body, person: Tensor, layers: dict[int, Tensor]) -> Labels:
    """Where masks overlap, the garment wins: a pixel of it under another label could stay in the agnostic image."""
    from scipy import ndimage

    scale = min(1, _WORKING_SIDE / body.size.max())
    size = (body.size * scale).round().astype(int).clip(1).tolist()
    labels, outline = np.zeros(size[::-1], np.uint8), _main_pieces(_resized(person, size))
    for label in (HAIR, ARM, SHOE, PANTS, DRESS, UPPER):
        if label in layers:
            mask = _resized(layers[label], size)
            if label in (UPPER, DRESS, PANTS):  # with its prints, but not a hand that lies on it
                mask &= _main_pieces(mask) | outline
                mask |= ndimage.binary_fill_holes(mask) & (labels == 0)
            labels[mask] = label
    rest = outline & (labels == 0)
    # The person's outline is a little wider than a garment's, and so are the gaps at its seams.
    for label in (UPPER, DRESS, PANTS):
        labels[rest & (labels == 0) & dilated(labels == label, round(_FRINGE * max(size)))] = label
    rest &= labels == 0
    # The hem's place is least sure, and background is hidden whichever half is replaced.
    labels[(labels == PANTS) & dilated(labels == UPPER, round(_FRINGE * max(size)))] = 0
    rows, columns = np.nonzero(rest)
    places = np.stack([columns, rows], 1) / scale
    labels[rest] = _by_nearest_bone(body, places)
    return _enlarged(labels, body.prompter.size)


def _by_nearest_bone(body: _Body, places: Any) -> Labels:
    """For what no prompt has claimed, which is mostly skin."""
    points, chin = body.points, body.nose + 0.42 * (body.neck - body.nose)
    bones = [(NECK, body.neck, body.neck + body.down), (NECK, body.neck, chin)]
    bones += [
        (label, points[limb[i]], points[limb[i + 1]])
        for label, limbs in ((ARM, _ARMS), (LEG, _LEGS))
        for limb in limbs
        for i in (0, 1)
    ]
    bones = [bone for bone in bones if not np.isnan(bone[1:]).any()]

    def distance(start: Any, end: Any) -> Any:
        along = ((places - start) @ (end - start) / max(1, (end - start) @ (end - start))).clip(0, 1)
        return np.hypot(*(places - start - along[:, None] * (end - start)).T)

    labels = np.array([label for label, _, _ in bones], np.uint8)[np.argmin([distance(*bone[1:]) for bone in bones], 0)]
    level = body.neck - 0.12 * body.down if np.isnan(chin).any() else chin
    return np.where((places - level) @ body.down < 0, np.uint8(FACE), labels)


def lay_flat_mask(prompter: Prompter) -> Mask:
    """The garment in a product photo. A rough mask gives the box for a second prompt, which takes in its trim."""
    size = np.array(prompter.size)
    middle = size * [(0.42, 0.4), (0.58, 0.4), (0.42, 0.6), (0.58, 0.6)]
    corners = list(size * [(0.01, 0.01), (0.99, 0.01), (0.01, 0.99), (0.99, 0.99)])
    working = (size * min(1, _WORKING_SIDE / size.max())).round().astype(int).clip(1).tolist()

    def garments(found: Sequence[Candidate]) -> list[tuple[Mask, float]]:
        masks = [(_solid(_resized(logits, working)), score) for logits, score in found]
        return [(mask, score) for mask, score in masks if mask.any() and border(dilated(mask, 8)).mean() < _MOST_BORDER]

    rough = garments(prompter.candidates(middle, corners))
    # Asked for the backdrop, it leaves out all of the garment.
    rough += garments(
        [Candidate(-logits, score) for logits, score in prompter.candidates(np.array(corners), list(middle))]
    )
    if not (sure := [mask for mask, score in rough if score > LEAST_SCORE]):
        raise Unsure("the segmenter finds no one garment on a backdrop")
    whole = max(sure, key=np.count_nonzero)
    box = Box(*(np.array(Box.around(whole)) * size.max() / max(working)).round().astype(int).tolist())
    fine = [mask for mask, _ in garments(prompter.candidates(middle[:0], (), box))]
    agreement = [np.count_nonzero(mask & whole) / np.count_nonzero(mask | whole) for mask in fine]
    if max(agreement, default=0) < _LEAST_AGREEMENT:
        raise Unsure("the segmenter gives the garment two different outlines")
    return _enlarged(fine[int(np.argmax(agreement))], prompter.size)


def _solid(mask: Mask) -> Mask:
    from scipy import ndimage

    return ndimage.binary_fill_holes(_main_pieces(mask))


def _resized(logits: Tensor, size: Sequence[int]) -> Mask:
    return F.interpolate(logits[None, None], size[::-1], mode="bilinear")[0, 0].numpy() > 0


def _enlarged(values: Any, size: tuple[int, int]) -> Any:
    return np.array(Image.fromarray(values).resize(size, Image.Resampling.NEAREST))


def _main_pieces(mask: Mask) -> Mask:
    """Without the specks that the segmenter leaves on the backdrop. Hair or an arm may cut a garment in pieces."""
    from scipy import ndimage

    pieces, _ = ndimage.label(mask)
    areas = np.bincount(pieces.ravel())[1:]
    return np.concatenate([[False], areas >= 0.01 * areas.sum()])[pieces]
