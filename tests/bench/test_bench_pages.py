"""The manual's generated regions."""

import pytest

from benchmarks.pages import filled, refresh, stale_files
from tests.bench.result_rows import row

ROWS = [
    row("ours", 0.5, saved_bytes=2**20),
    row("eager", 2, saved_bytes=2**22),
    row("torch.compile", 1, saved_bytes=2**21),
    row("ours", 3, case="large"),
    {"op": "peak", "measured_gib": 18.77},
]


@pytest.fixture
def page(tmp_path):
    return tmp_path / "page.md"


def contents(page, marker):
    page.write_text(f"Before <!-- {marker} -->old<!-- end --> after\n")
    return filled(page, ROWS)[0].removeprefix(f"Before <!-- {marker} -->").removesuffix("<!-- end --> after\n").strip()


@pytest.mark.parametrize(
    ("marker", "text"),
    [
        ('figure case="small"', "2.00×"),
        ('figure case="small"\n  against="eager"', "4.00×"),
        ('figure case="s*" show="saved_bytes/peer" against="eager"', "25%"),
        ('figure case="small" of="eager" show="seconds"', "2 s"),
        ('figure case="huge" missing="not yet measured"', "not yet measured"),
        ('figure case="small" missing="not yet measured"', "2.00×"),
        ('figure op="peak" show="measured_gib"', "18.8"),
        ('table op="peak" columns="op|measured_gib:GiB"', "| op | GiB |\n| --- | --- |\n| peak | 18.8 |"),
        (
            'table case="large|small" contender="ours" transpose="yes"',
            "| case (forward) | large | small |\n| --- | --- | --- |\n| ours | 3 s | 500 ms, 1 MiB saved |",
        ),
    ],
)
def test_what_a_marker_gives(page, marker, text):
    assert contents(page, marker) == text


@pytest.mark.parametrize(
    ("marker", "message"),
    [
        ('table op="norm" case="smal"', "line 1: no committed row has case='smal'"),
        ('table case="large" contender="ours|eager"', "contender='eager'"),
        ('table op="peak"', "needs `columns`"),
        ('table op="peak" columns="seconds"', "the field 'seconds'"),
        ("table norm", 'a setting is name="value"'),
        ('figure op="norm"', "the rows of one case"),
        ('figure case="large"', "names no peer"),
        ('figure case="small" show="watts"', "no field 'watts'"),
        ('plot op="norm"', "an image link"),
        ('table op="norm" -->\nprose\n<!-- table op="norm"', "has no <!-- end -->"),
    ],
)
def test_a_bad_marker_is_named(page, marker, message):
    with pytest.raises(ValueError, match=message):
        contents(page, marker)


def test_a_marker_in_a_code_block_is_an_example(page):
    page.write_text('```\n<!-- table op="other" -->\n<!-- end -->\n```\n')
    assert stale_files(page, ROWS) == []


def test_a_page_and_its_plot_are_stale_until_refreshed(page):
    page.write_text('<!-- table op="norm" -->\n<!-- end -->\n<!-- plot case="small" -->![](plot.png)<!-- end -->\n')
    both = [page, page.with_name("plot.png")]
    assert refresh(page, ROWS) == both
    assert stale_files(page, ROWS) == []
    assert stale_files(page, [row("ours", 0.6), *ROWS[1:]]) == both
