"""One loader worker's speed, on drawn 768×1024 files, and the time to open a manifest."""

import pytest
import torch

from mmvto_fast.bench.case import Trial
from mmvto_fast.data import open_dataset
from tests.data.drawn_files import person_entry, row, write_manifest, write_manifest_files

RESOLUTION, FACTS = (1024, 512), {"op": "data", "contender": "ours"}
GARMENTS = {
    "lay-flat with a mask": row()["garments"],
    "lay-flat without a mask": {"upper": {"image": "top.jpg"}},
    "worn pair": dict.fromkeys(("upper", "lower", "full"), person_entry("bea")),
}


@pytest.fixture
def device():
    """The CPU, with the one thread that a DataLoader gives a worker."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield torch.device("cpu")
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_manifest_files(tmp_path_factory.mktemp("data"), height=1024)


@pytest.mark.parametrize("case", GARMENTS)
def test_load_a_sample(measure, folder, case):
    dataset = open_dataset(write_manifest(folder, row(garments=GARMENTS[case])), RESOLUTION)
    assert dataset[0].garments.shape == (1, *RESOLUTION, 3)
    measure([Trial(lambda: dataset[0], {}, FACTS | {"case": case, "passes": "load a sample"})])


@pytest.mark.parametrize("rows", [10_000, *(pytest.param(rows, marks=pytest.mark.full) for rows in (10**5, 10**6))])
def test_open_a_manifest(measure, folder, rows):
    path = write_manifest(folder, *[row()] * rows)

    def call():
        assert len(open_dataset(path, RESOLUTION)) == rows

    measure([Trial(call, {}, FACTS | {"case": f"{rows:,} rows", "passes": "open a manifest"})], rounds=1)
