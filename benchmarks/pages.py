"""`python -m benchmarks.pages`: fills the manual's marked regions from the committed rows."""

import hashlib
import json
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from benchmarks import regions
from benchmarks.command import run
from benchmarks.merge import RESULTS
from mmvto_fast.bench.rows import Row, read_rows
from mmvto_fast.publishing import claimed_file

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
_OPENING = r"<!-- (?P<kind>table|figure|plot) (?P<settings>[^>]*?) -->"
# A marker inside a code block is an example. A region's text cannot hold a comment, so a lost end is noticed.
_REGION = re.compile(rf"^```.*?^```|{_OPENING}(?:(?P<text>(?:(?!<!--).)*)<!-- end -->)?", re.DOTALL | re.MULTILINE)
_DIGEST = "Rows"  # the text chunk in which a plot's file says what it shows


class Plot(NamedTuple):
    path: Path
    kind: str
    rows: list[Row]

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps([self.kind, self.rows]).encode()).hexdigest()

    def is_stale(self) -> bool:
        """By its rows, since the pixels change with matplotlib's version."""
        if not self.path.exists():
            return True
        with Image.open(self.path) as picture:
            return picture.info.get(_DIGEST) != self.digest

    def draw(self) -> None:
        from benchmarks.plots import PLOTS

        if self.kind not in PLOTS or not (figure := PLOTS[self.kind](self.rows)):
            raise ValueError(f"{self.path}: `show` must be one of {', '.join(PLOTS)}, and its rows must have that")
        with claimed_file(self.path, lambda path: _DIGEST.encode() in path.read_bytes()) as output:
            output.publish(lambda draft: figure.savefig(draft, metadata={_DIGEST: self.digest}))


def committed_rows(results: Path = RESULTS) -> list[Row]:
    return [row | {"file": path.name} for path in sorted(results.glob("*.jsonl")) for row in read_rows(path)]


def filled(page: Path, rows: list[Row]) -> tuple[str, list[Plot]]:
    """The page's text as the rows would have it, and the plots that it shows."""
    text, plots = page.read_text(encoding="utf-8"), []

    def contents(kind: str, settings: dict[str, str], old: str) -> str:
        if kind != "plot":
            missing = settings.pop("missing", None)
            try:
                new = (regions.table if kind == "table" else regions.figure)(rows, **settings)
            except regions.NoRowsError:
                if (new := missing) is None:
                    raise
            return f"\n\n{new}\n\n" if kind == "table" else new
        if not (link := re.search(r"!\[.*?\]\((.+?\.png)\)", old)):
            raise ValueError("a plot's region must hold an image link to a PNG file")
        plots.append(Plot(page.parent / link[1], settings.pop("show", "speed"), regions.select(rows, settings)))
        return old

    def fill(region: re.Match[str]) -> str:
        if not region["kind"]:
            return region[0]
        try:
            if region["text"] is None:
                raise ValueError("the region has no <!-- end -->")
            new = contents(region["kind"], dict(_settings(region["settings"])), region["text"])
        except ValueError as error:
            raise ValueError(f"{page}, line {len(text[: region.end('kind')].splitlines())}: {error}") from error
        return f"{text[region.start() : region.start('text')]}{new}<!-- end -->"

    return _REGION.sub(fill, text), plots


def _settings(text: str) -> Iterator[tuple[str, str]]:
    for word in shlex.split(text):
        name, equals, value = word.partition("=")
        if not equals:
            raise ValueError(f'a setting is name="value", got {word!r}')
        yield name, value


def stale_files(page: Path, rows: list[Row]) -> list[Path]:
    text, plots = filled(page, rows)
    return [page] * (text != page.read_text(encoding="utf-8")) + [plot.path for plot in plots if plot.is_stale()]


def refresh(page: Path, rows: list[Row]) -> list[Path]:
    """Rewrite what is stale, and name it."""
    with claimed_file(page, Path.is_file) as output:
        stale, (text, plots) = stale_files(page, rows), filled(page, rows)
        if page in stale:
            output.publish(lambda draft: draft.write_text(text, encoding="utf-8"))
    for plot in filter(Plot.is_stale, plots):
        plot.draw()
    return stale


def main() -> None:
    """Fill the tables, figures and plots of README.md and docs/ from benchmarks/results."""
    rows = committed_rows()
    for page in PAGES:
        for path in refresh(page, rows):
            print(f"wrote {path.relative_to(ROOT)}")


if __name__ == "__main__":
    run(main)
