"""Does a model trained on drawn figures do what it is told? `python -m benchmarks.tryon_quality RUN ROWS.jsonl`.

Figures and garments come from the `test` split, which training never sees. For each request the true picture can be
drawn, so errors are against that, in levels of 0 to 255. The seeds are the same on both sides of every comparison.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from itertools import chain, islice
from pathlib import Path
from typing import Annotated

import torch
import typer
from torch import Tensor

from benchmarks.command import run
from mmvto_fast.bench.rows import Row, read_rows, stamped
from mmvto_fast.data import Procedural, collate
from mmvto_fast.data.layout.questions import Sleeve
from mmvto_fast.data.preprocess import framed, prepare
from mmvto_fast.data.preprocess.photos import Part
from mmvto_fast.data.procedural.scene import Scene
from mmvto_fast.data.sheet import grid, to_picture
from mmvto_fast.publishing import claimed_file
from mmvto_fast.training.finetune import finetune_person
from mmvto_fast.tryon import PersonFeatures, Sampling, TryOnPipeline

FIGURES, PEOPLE, OUTFITS = 48, 4, 12
SAMPLING = Sampling("ancestral", 32)
CHANGED = 24  # levels; a pixel that differs by more between two true pictures is one that should move
AVERAGE_BUILD, UNUSUAL_BUILD = 1.035, 0.14


class Studio:
    """Try-ons of scenes, and their true pictures, as [N, 3, H, W] levels."""

    def __init__(self, pipeline: TryOnPipeline) -> None:
        self.pipeline = pipeline
        self.drawn = Procedural(pipeline.resolution, "test", kinds=("upper", "lower"))

    def scenes(self, count: int, accepts: Callable[[Scene], bool]) -> list[Scene]:
        """With no jacket, which would hide the top."""
        scenes = map(self.drawn.scene, range(len(self.drawn)))
        return list(islice((scene for scene in scenes if not scene.outfit.outer and accepts(scene)), count))

    def try_on(
        self,
        people: Sequence[Scene],
        wanted: Sequence[Scene],
        layout: str | None = None,
        features: PersonFeatures | None = None,
    ) -> Tensor:
        """Each person's photo, in their own clothes, with the garments and layout of the wanted scene."""
        examples = [
            prepare(
                self.drawn.person(person), self.drawn.garments(scene.outfit, i), scene.layout, self.drawn.resolution
            )
            for i, (person, scene) in enumerate(zip(people, wanted, strict=True))
        ]
        conditions, seeds = collate(examples).to("cpu")[1], range(len(examples))
        images = self.pipeline(conditions, layout=layout, person_features=features, seed=seeds, sampling=SAMPLING)
        return 127.5 * (images.cpu() + 1)

    def truth(self, scenes: Sequence[Scene]) -> Tensor:
        return 127.5 * (collate([self.drawn.render(scene, 0) for scene in scenes]).to("cpu")[0] + 1)

    def region(self, scenes: Sequence[Scene], part: Part) -> Tensor:
        masks = [framed(self.drawn.person(scene), self.drawn.resolution).mask([part]) for scene in scenes]
        return torch.stack([torch.from_numpy(mask) for mask in masks])[:, None]


def mean_in(values: Tensor, region: Tensor) -> Tensor:
    """[N, 3]"""
    return (values * region).sum((2, 3)) / region.sum((2, 3))


def colour_error(got: Tensor, want: Tensor, region: Tensor) -> float:
    """Of the region's mean colour."""
    return mean_in(got - want, region).abs().nanmean().item()


def pixel_error(got: Tensor, want: Tensor, region: Tensor) -> float:
    return mean_in((got - want).abs(), region).nanmean().item()


def differing(first: Tensor, second: Tensor) -> Tensor:
    return (first - second).abs().mean(1, keepdim=True) > CHANGED


def garment_rows(studio: Studio, pictures: list[Tensor]) -> Iterator[Row]:
    people = studio.scenes(FIGURES, lambda scene: True)
    swapped = [
        scene._replace(outfit=scene.outfit._replace(top=people[i - 1].outfit.top)) for i, scene in enumerate(people)
    ]
    others = [scene._replace(outfit=people[i - 2].outfit) for i, scene in enumerate(people)]
    before, after, misled = (studio.try_on(people, wanted) for wanted in (people, swapped, others))
    truth = studio.truth(swapped)
    pictures += [truth, after]
    for name, part in (("top, swapped", Part.UPPER), ("bottom, the same", Part.LOWER)):
        region = studio.region(swapped, part) & studio.region(people, part)
        yield {
            "check": "garments",
            "garment": name,
            "error_with_right_garments": colour_error(after, truth, region),
            "error_with_wrong_garments": colour_error(misled, truth, region),
            "change": colour_error(after, before, region),
        }


def layout_rows(studio: Studio, pictures: list[Tensor]) -> Iterator[Row]:
    people = studio.scenes(FIGURES, lambda scene: scene.layout.sleeve is Sleeve.LONG)
    for choice, phrases in (("tucked", ("untucked", "tucked in")), ("rolled", ("sleeves down", "rolled sleeves"))):
        true_off, true_on = (
            studio.truth([scene._replace(styling=scene.styling._replace(**{choice: on})) for scene in people])
            for on in (False, True)
        )
        off, on = (studio.try_on(people, people, phrase) for phrase in phrases)
        pictures += [off, on]
        region, wanted = differing(true_on, true_off), true_on - true_off
        # The least-squares factor from the true change to the model's: 1 is all of it, 0 none, below 0 the wrong way.
        shares = (mean_in((on - off) * wanted, region).sum(1) / mean_in(wanted**2, region).sum(1))[
            region.any((1, 2, 3))
        ]
        yield {
            "check": "layout",
            "phrases": " to ".join(f'"{phrase}"' for phrase in phrases),
            "right_way": f"{int((shares > 0).sum())} of {len(shares)}",
            "made": f"{shares.median():.0%}",
            "change": pixel_error(on, off, region),
            "change_elsewhere": pixel_error(on, off, ~region & (studio.region(people, Part.BACKGROUND) == 0)),
        }


def person_rows(studio: Studio, pictures: list[Tensor]) -> Iterator[Row]:
    def shows_tattoo(scene: Scene) -> bool:
        return scene.layout.sleeve in (Sleeve.SLEEVELESS, Sleeve.SHORT)

    outfits = studio.scenes(OUTFITS, shows_tattoo)
    people = studio.scenes(
        PEOPLE, lambda s: shows_tattoo(s) and abs(s.figure.build - AVERAGE_BUILD) > UNUSUAL_BUILD and s not in outfits
    )
    others, wanted, before, after = Procedural(studio.drawn.resolution), [], [], []
    for person in people:
        features = finetune_person(studio.pipeline, studio.drawn.person(person), others, layout=person.layout)
        dressed = [person._replace(outfit=scene.outfit, styling=scene.styling) for scene in outfits]
        wanted += dressed
        before.append(studio.try_on([person] * OUTFITS, dressed))
        after.append(studio.try_on([person] * OUTFITS, dressed, features=features))
    truth, results = studio.truth(wanted), {"before": torch.cat(before), "after": torch.cat(after)}
    pictures += [
        images.unflatten(0, (PEOPLE, -1)).transpose(0, 1).flatten(0, 1) for images in (truth, *results.values())
    ]

    def where_it_shows(without: Callable[[Scene], dict[str, object]]) -> Tensor:
        return differing(truth, studio.truth([s._replace(figure=s.figure._replace(**without(s))) for s in wanted]))

    clothes = studio.region(wanted, Part.UPPER), studio.region(wanted, Part.LOWER)
    for trait, error, region in (
        ("pixels that the build decides", pixel_error, where_it_shows(lambda s: {"build": AVERAGE_BUILD})),
        ("pixels of the tattoo", pixel_error, where_it_shows(lambda s: {"tattoo": s.figure.skin})),
        ("colour of the unseen top", colour_error, clothes[0]),
        ("colour of the unseen bottom", colour_error, clothes[1]),
    ):
        yield {"check": "person", "trait": trait} | {when: error(got, truth, region) for when, got in results.items()}


def main(checkpoint: Path, rows: Path, sheet: Annotated[Path | None, typer.Option(help="A new PNG.")] = None) -> None:
    """Measure how a `tiny` run follows garments and layouts, and what person fine-tuning gains."""
    pictures, lines = [], []
    with (
        claimed_file(rows, lambda path: all("check" in row for row in read_rows(path))) as rows_output,
        claimed_file(sheet) if sheet else nullcontext() as sheet_output,
    ):
        studio = Studio(TryOnPipeline.from_pretrained(checkpoint))
        for row in chain(*(check(studio, pictures) for check in (garment_rows, layout_rows, person_rows))):
            row = {key: round(x, 1) if isinstance(x, float) else x for key, x in row.items()}
            lines.append(json.dumps(stamped(row, studio.pipeline.device)) + "\n")
            print(lines[-1], end="", flush=True)
        rows_output.publish(lambda draft: draft.write_text("".join(lines)))
        if sheet_output:
            cells = [[to_picture(image / 127.5 - 1) for image in images[:16]] for images in pictures]
            sheet_output.publish(grid(cells, zoom=2).save)


if __name__ == "__main__":
    run(main)
