"""The data for fine-tuning on one photo (the paper's section 3.4): its garments as other people would wear them."""

import os
from collections.abc import Callable, Collection, Iterator
from itertools import cycle, islice
from random import Random

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mmvto_fast.annotation.photos import DEFAULT_MODELS, find_parse_map
from mmvto_fast.annotation.prompts import Unsure
from mmvto_fast.data import DataError, Example, ExampleDataset, FileDataset, Layout, collate
from mmvto_fast.data.preprocess import framed, prepare
from mmvto_fast.data.preprocess.parsing import parse_try_on
from mmvto_fast.data.preprocess.photos import Joint, PersonPhoto
from mmvto_fast.data.sheet import to_picture
from mmvto_fast.data.sources.schemes import parsed_person
from mmvto_fast.data.sources.subjects import person_of
from mmvto_fast.diffusion.sampling import SEED_LIMIT, Sampling
from mmvto_fast.tryon import TryOnPipeline

_CANDIDATES = 3  # people who are looked at, for each that is chosen
_BUILD_VALUES = 3


def synthetic_pairs(
    pipeline: TryOnPipeline,
    person: PersonPhoto,
    kinds: Collection[str],
    layout: Layout,
    others: ExampleDataset,
    *,
    count: int,
    batch_size: int,
    sampling: Sampling,
    dye: float,
    seed: int,
    say: Callable[[str], None],
    own_photo: str | None = None,
) -> Iterator[Example]:
    """`count` examples whose target is `person`, and whose garments are cut out of a try-on on someone else.

    In each, the person's garments are dyed another colour, so that the features cannot learn the photo's own.
    A try-on on which a garment does not show gives way to the next; at most `count` may.
    """
    resolution, rng = pipeline.resolution, Random(f"{seed}/wearers")
    order = _other_people(others, rng.sample(range(len(others)), min(len(others), _CANDIDATES * count)), own_photo)
    order = _spanning(others, order, say)
    garments, people = " and ".join(kinds), min(count, len(order))
    say(f"making {count} pairs: trying the {garments} garment on {people} other {'people' if people > 1 else 'person'}")
    wearers = (person_of(others, index) for index in islice(cycle(order), 2 * count))
    made = tried = 0

    def dressed_as(wearer: PersonPhoto, model: PersonPhoto) -> Example:
        return prepare(wearer, {kind: model.garment(kind) for kind in kinds}, layout, resolution)

    while made < count:
        batch = list(islice(wearers, min(batch_size, count - made)))
        if not batch:
            raise ValueError(
                f"only {made} of {tried} try-ons on other people showed the {garments} garment: "
                "the model is too little trained, or the photos in --data do not show that part of the body"
            )
        tried += len(batch)
        owners = [_dyed(person, kinds, dye, rng) for _ in batch]
        conditions = collate(list(map(dressed_as, batch, owners))).to(pipeline.device)[1]
        images = pipeline(conditions, seed=[rng.randrange(SEED_LIMIT) for _ in batch], sampling=sampling)
        for picture, photo, owner in zip(map(to_picture, images), batch, owners, strict=True):
            wearer = framed(photo, resolution)
            if isinstance(others, FileDataset):
                result = segmented(picture, wearer, kinds)
            else:
                result = PersonPhoto(
                    picture, parse_try_on(picture, wearer, framed(owner, resolution), kinds), wearer.keypoints
                )
            if result and all(map(result.wears, kinds)):
                made += 1
                yield dressed_as(owner, result)


def segmented(picture: Image.Image, wearer: PersonPhoto, kinds: Collection[str]) -> PersonPhoto | None:
    """A try-on with its parse map, or None if the segmenter is unsure of it."""
    try:
        labels = find_parse_map(DEFAULT_MODELS, picture, wearer.keypoints, tuple(kinds))
    except Unsure:
        return None
    return parsed_person(picture, labels, wearer.keypoints, "cihp")


def _dyed(person: PersonPhoto, kinds: Collection[str], strength: float, rng: Random) -> PersonPhoto:
    """The photo with each garment blended with a random colour."""
    picture = person.picture.copy()
    for kind in kinds:
        opacity = person.garment(kind).mask * np.uint8(round(255 * strength))
        picture.paste(tuple(rng.randbytes(3)), mask=Image.fromarray(opacity))
    return person._replace(picture=picture)


def _other_people(dataset: ExampleDataset, indices: list[int], own_photo: str | None) -> list[int]:
    """One item for each photo of a person, which a list may name many times."""
    if not isinstance(dataset, FileDataset):
        return indices
    by_photo: dict[str, int] = {}
    for index in indices:
        by_photo.setdefault(os.path.realpath(dataset.record(index).person.image), index)
    if own_photo:
        by_photo.pop(os.path.realpath(own_photo), None)
    if not by_photo:
        raise ValueError("fine-tuning needs other people, and --data shows only this one")
    return list(by_photo.values())


def _spanning(dataset: ExampleDataset, indices: list[int], say: Callable[[str], None]) -> list[int]:
    """Those who can be read, each next one the furthest in pose and build from all before."""
    described = {}
    for index in indices:
        try:
            described[index] = _pose_and_build(person_of(dataset, index).thumbnail())
        except DataError as error:
            say(f"warning: skipping a person: {error}")
    if not described:
        raise ValueError(f"none of the {len(indices)} people taken from --data can be read")
    return [list(described)[row] for row in farthest_first(np.array(list(described.values())))]


def farthest_first(descriptions: NDArray[np.floating]) -> Iterator[int]:
    """The rows of `_pose_and_build`. What is unknown counts as average, and pose and build count alike."""
    known = np.ma.masked_invalid(descriptions)
    places = (known - known.mean(0)).filled(0)
    for part in (places[:, :-_BUILD_VALUES], places[:, -_BUILD_VALUES:]):
        part /= np.linalg.norm(part) or 1
    distances, row = np.full(len(places), np.inf), 0
    for _ in places:
        yield row
        distances = np.minimum(distances, np.linalg.norm(places - places[row], axis=1))
        distances[row] = -1
        row = int(distances.argmax())


def _pose_and_build(person: PersonPhoto) -> NDArray[np.floating]:
    """The joints from the neck, then the outline's widths at chest, waist and hips; all in torso lengths."""
    levels = person.torso_levels()
    per_pixel, widths = (levels[-1] - levels[0]) / max(1, len(levels) - 1), np.count_nonzero(person.parts, axis=1)
    build = [widths[rows].mean() if (rows := abs(levels - level) < 0.15).any() else np.nan for level in (0.35, 0.7, 1)]
    return np.concatenate([(person.keypoints - person.keypoints[Joint.NECK]).ravel(), build]) * per_pixel
