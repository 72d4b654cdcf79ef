"""The data for fine-tuning on one photo (the paper's section 3.4): its garments as other people would wear them."""

import os
from collections import deque
from collections.abc import Callable, Collection, Iterator
from itertools import islice
from random import Random

import numpy as np
from PIL import Image

from mmvto_fast.data import DataError, Example, ExampleDataset, FileDataset, Layout, collate
from mmvto_fast.data.preprocess import framed, prepare
from mmvto_fast.data.preprocess.parsing import parse_try_on
from mmvto_fast.data.preprocess.photos import PersonPhoto
from mmvto_fast.data.sheet import to_picture
from mmvto_fast.data.sources.subjects import person_of
from mmvto_fast.diffusion.sampling import SEED_LIMIT, Sampling
from mmvto_fast.tryon import TryOnPipeline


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
    order = _other_people(others, rng.sample(range(len(others)), min(len(others), 2 * count)), own_photo)
    garments, people = " and ".join(kinds), min(count, len(order))
    say(f"making {count} pairs: trying the {garments} garment on {people} other {'people' if people > 1 else 'person'}")
    wearers = _readable(others, order, 2 * count, say)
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
            parts = parse_try_on(picture, wearer, framed(owner, resolution), kinds)
            result = PersonPhoto(picture, parts, wearer.keypoints)
            if all(map(result.wears, kinds)):
                made += 1
                yield dressed_as(owner, result)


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


def _readable(
    dataset: ExampleDataset, indices: list[int], most: int, say: Callable[[str], None]
) -> Iterator[PersonPhoto]:
    """The people in turn, round again if they are few. One who cannot be read is dropped."""
    waiting = deque(indices)
    while waiting and most:
        index = waiting.popleft()
        try:
            person = person_of(dataset, index)
        except DataError as error:
            say(f"warning: skipping a person: {error}")
        else:
            waiting.append(index)
            most -= 1
            yield person
    if not waiting:
        raise ValueError(f"none of the {len(indices)} people taken from --data can be read")
