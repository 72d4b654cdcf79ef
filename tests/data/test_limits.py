"""Past a limit, a data file is refused in one short line, without being read whole."""

import json
import os

import pytest

from mmvto_fast.data import DataError, open_dataset, parse_layout
from mmvto_fast.data.check import check_source
from mmvto_fast.data.sources import listing
from mmvto_fast.data.sources.keypoints import read_keypoints
from mmvto_fast.data.sources.subjects import open_person
from tests.data.drawn_files import person_entry, row, write_manifest

RESOLUTION = (64, 32)
LONG = "x" * 20_000


def assert_refused(cause, function, *arguments):
    with pytest.raises(ValueError, match=cause) as raised:
        function(*arguments)
    assert len(str(raised.value)) < 1500
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("size", "cause"), [(2**17, "line 1 is longer than the limit"), (2**31 + 1, "at most 2,147,483,648 bytes")]
)
@pytest.mark.parametrize("name", ["data.jsonl", "train_pairs.txt"])
def test_a_list_with_no_end(tmp_path, name, size, cause):
    (tmp_path / "train").mkdir()
    (tmp_path / name).touch()
    os.truncate(tmp_path / name, size)
    assert_refused(cause, open_dataset, str(tmp_path / name if name == "data.jsonl" else tmp_path), RESOLUTION)


def test_too_many_lines_are_refused_before_any_is_parsed(tmp_path):
    (tmp_path / "data.jsonl").write_bytes(b"{" + b"\n" * (listing.MAX_LINES + 1))
    assert_refused("more lines than the limit", open_dataset, str(tmp_path / "data.jsonl"), RESOLUTION)


def test_checking_gives_up_on_a_file_that_is_no_list(tmp_path):
    faults = list(check_source(write_manifest(tmp_path, *["?"] * 5000), RESOLUTION).faults)
    assert len(faults) == listing.MAX_BAD_LINES + 1
    assert "not read past" in faults[-1][1]


LONG_VALUES = {
    "key": (row(**{LONG: 1}), "unknown key"),
    "split": (row(split=LONG), "must be one of train"),
    "version": (row(version=LONG), "this release reads 1"),
    "path": (row(person=person_entry(LONG)), "do not exist"),
    "layout": (row(layout=LONG), "at most 1000 characters"),
    "marks": (row(model_labelled=[0] * 10_000), "model_labelled must"),
    "digits": (f'{{"version": {"9" * 20_000}}}', "line 1"),
}


@pytest.mark.parametrize(("bad", "cause"), LONG_VALUES.values(), ids=LONG_VALUES)
def test_a_long_value_is_not_echoed(tmp_path, bad, cause):
    assert_refused(cause, open_dataset, write_manifest(tmp_path, bad), RESOLUTION)


KEYPOINT_FILES = {
    "size": (" " * 2**20 + "{}", "larger than the limit"),
    "nesting": ("[" * 100_000, "nested deeper"),
    "coordinates": (json.dumps({"keypoints": [[1e30, 1e300, 1, 0]] * 18}), "18 rows"),
}


@pytest.mark.parametrize(("text", "cause"), KEYPOINT_FILES.values(), ids=KEYPOINT_FILES)
def test_a_keypoint_file_past_a_limit(tmp_path, text, cause):
    (tmp_path / "pose.json").write_text(text)
    assert_refused(rf"pose\.json: .*{cause}", read_keypoints, str(tmp_path / "pose.json"), None)


def test_arguments_past_a_limit():
    assert_refused("N from 0 to 999", open_person, "procedural:" + "9" * 100_000, RESOLUTION)
    assert_refused("no such file", open_person, LONG, RESOLUTION)
    assert_refused("no such folder", open_dataset, LONG, RESOLUTION)
    assert_refused("from 1 to 8,192", open_dataset, "procedural", (102_400, 51_200))
    assert_refused("from 1 to 8,192", check_source, "anything", (102_400, 51_200))
    assert_refused("unknown phrase", parse_layout, "x" * 1000)


def test_a_list_can_be_opened_though_files_are_missing(tmp_path):
    dataset = open_dataset(write_manifest(tmp_path, row()), RESOLUTION, check_files=False)
    with pytest.raises(DataError, match=r"ann\.jpg: No such file"):
        dataset[0]
