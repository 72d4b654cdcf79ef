import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmvto_fast.formats import MAX_JSON_BYTES, MAX_NESTING, Format, parse_json, shortened

JSON = st.recursive(st.none() | st.integers() | st.text(), lambda x: st.lists(x) | st.dictionaries(st.text(), x))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(JSON, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_stamped_content_reads_back(content, encoding):
    stored = parse_json(Format(3).text({"content": content, "format_version": 9}).encode(encoding))
    assert stored == {"format_version": 3, "content": content}


def test_only_the_readable_versions_pass():
    run = Format(3, oldest=2, key="run_format_version")
    assert [run.check(stored) for stored in ({run.key: 2}, run.stamp({}), run.metadata())] == [2, 3, 3]
    for version in (1, 4, None, 2.0, [2]):
        with pytest.raises(ValueError, match=r"it has run format version .*, and this release reads 2 to 3"):
            run.check({run.key: version})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: "[" * 10**6, "nested deeper"),
        (lambda: "[" * (MAX_NESTING + 1) + "]" * (MAX_NESTING + 1), "nested deeper"),
        (lambda: "[" * MAX_NESTING + "]" * MAX_NESTING, "JSON object"),
        (lambda: " " * (MAX_JSON_BYTES + 1), "larger than"),
        (lambda: json.dumps({"format_version": "x" * 10**6}), "format version"),
        (lambda: json.dumps({"format_version": True}), "format version True"),
        (lambda: "{", "line 1"),
    ],
)
def test_a_bad_file_is_named_in_a_short_error(tmp_path, content, cause):
    (tmp_path / "a.json").write_text(content())
    with pytest.raises(ValueError, match=rf"cannot read .*a\.json: .*{cause}") as error:
        Format().read(tmp_path / "a.json")
    assert len(str(error.value)) < 400


def test_a_long_message_keeps_its_ends_on_one_line():
    line = shortened("a.json:\n" + "x" * 10**6 + "\n  give another")
    assert (line[:9], line[-14:], len(line) < 1000) == ("a.json: x", "x give another", True)
