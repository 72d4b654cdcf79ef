"""Writes try-on pictures, their sheet and their description to a folder, and takes up a job that left gaps."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor

from mmvto_fast.data import Batch, Example, ExampleDataset, FileDataset, collate
from mmvto_fast.data.pictures import read_picture
from mmvto_fast.data.results import FORMAT, picture_path, write_description
from mmvto_fast.data.sheet import result_sheet, to_picture
from mmvto_fast.formats import shortened
from mmvto_fast.publishing import held_folder, write_file

SHEET_FILE = "sheet.png"
SHEET_ROWS = 8
UNFINISHED_FILE = "unfinished.json"
MAX_CAUSES = 1000  # later failures are listed without theirs
_DIGEST_LENGTH = 8
_MAY_DIFFER = {"environment", "backends", "items"}  # a job may go on in another allocation

Examples = ExampleDataset | Sequence[Example]


def held_output(folder: Path) -> AbstractContextManager[None]:
    """Hold a folder that is new or empty, or has an unfinished job."""

    def check(names: set[str]) -> None:
        if names and UNFINISHED_FILE not in names:
            raise ValueError(f"{folder} is not empty; give another --out")

    return held_folder(folder, check)


def write_pictures(
    folder: Path,
    examples: Examples,
    description: Mapping[str, Any],
    *,
    check: Callable[[Batch], object],
    draw: Callable[[Batch, Sequence[int]], Tensor],
    batch_size: int,
    on_progress: Callable[[int], object],
) -> dict[int, str]:
    """Make the missing pictures of the first `description["count"]` items, in a folder of `held_output`.

    `draw(batch, indices)` gives their images. An item that cannot be read, or that `check` refuses, is passed over.
    Returns why each of those failed. If no picture can be made, nothing is written.
    """
    count, failed = description["count"], dict[int, str]()
    job = {**description, "items": _item_digests(examples, count)}
    made = {index for index in range(count) if picture_path(folder, index).exists()}
    _check_same_job(folder, job, made)

    def usable(indices: Iterable[int]) -> Iterator[tuple[int, Example]]:
        for index in indices:
            try:
                check(collate([example := examples[index]]))
            except (ValueError, OSError) as error:
                failed[index] = shortened(str(error)) if len(failed) < MAX_CAUSES else ""
            else:
                yield index, example

    waiting = usable([index for index in range(count) if index not in made])

    def next_batch() -> dict[int, Example]:
        return dict(islice(waiting, batch_size))

    with ThreadPoolExecutor() as pool:  # files are read and written while the device samples
        reading, is_marked = pool.submit(next_batch), False
        writes: Iterator[None] = iter(())
        while items := reading.result():
            reading = pool.submit(next_batch)
            images = draw(collate(list(items.values())), list(items)).cpu()
            list(writes)  # raises what went wrong with the batch before
            if not is_marked:  # only once there are pictures to keep, so that a job which fails at once leaves nothing
                write_file(folder / UNFINISHED_FILE, lambda draft: draft.write_text(FORMAT.text(job)))
                is_marked = True
            writes = pool.map(_save, map(to_picture, images), map(partial(picture_path, folder), items))
            made.update(items)
            on_progress(len(made) + len(failed))
        list(writes)

    if made:
        _write_sheet(folder, examples, sorted(made))
        write_description(folder, with_failures(description, failed))
        if not failed:
            (folder / UNFINISHED_FILE).unlink()
    return failed


def with_failures(description: Mapping[str, Any], failed: Mapping[int, str]) -> dict[str, Any]:
    return {**description, "failed": failed} if failed else dict(description)


def _item_digests(examples: Examples, count: int) -> str:
    """Of each item's row in a list, which the user may edit between two tries."""
    if not isinstance(examples, FileDataset):
        return ""
    records = map(examples.record, range(count))
    rows = (([Path(path).name for path in record.paths()], list(map(int, record.layout))) for record in records)
    return "".join(f"{zlib.crc32(ascii(row).encode()):0{_DIGEST_LENGTH}x}" for row in rows)


def _check_same_job(folder: Path, job: Mapping[str, Any], made: set[int]) -> None:
    if not (marker := folder / UNFINISHED_FILE).exists():
        return
    earlier, job = FORMAT.read(marker), FORMAT.stamp(job)
    if changed := [key for key in earlier | job if key not in _MAY_DIFFER and earlier.get(key) != job.get(key)]:
        raise ValueError(f"{folder} holds an unfinished job with other settings ({changed[0]}), listed in {marker}")
    digests = str(earlier.get("items", job["items"]))
    for index in sorted(made):
        place = slice(index * _DIGEST_LENGTH, (index + 1) * _DIGEST_LENGTH)
        if digests[place] != job["items"][place]:
            raise ValueError(
                f"{folder} holds a picture of item {index}, whose row in the list has changed since; "
                f"delete {picture_path(folder, index)} to make it again, or give another --out"
            )


def _write_sheet(folder: Path, examples: Examples, made: Sequence[int]) -> None:
    def rows() -> Iterator[tuple[Example, Image.Image]]:
        for index in made:
            with suppress(ValueError, OSError):  # its files have gone since its picture was made
                yield examples[index], read_picture(str(picture_path(folder, index)))

    if shown := list(islice(rows(), SHEET_ROWS)):
        inputs, results = zip(*shown, strict=True)
        _save(result_sheet(*collate(inputs).to("cpu"), results), folder / SHEET_FILE)


def _save(picture: Image.Image, path: Path) -> None:
    write_file(path, partial(picture.save, compress_level=1))
