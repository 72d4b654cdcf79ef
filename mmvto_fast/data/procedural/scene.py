"""What a procedural picture shows, as plain values, and how each is drawn by lot.

Figure, stance, outfit and styling are independent: `scene._replace(outfit=...)` is the same person in other clothes.
Lengths are shares of the picture's height, and angles are radians.
"""

from __future__ import annotations

import colorsys
from collections.abc import Collection
from random import Random
from typing import NamedTuple

from mmvto_fast.data.layout.questions import Closed, Layout, Outer, Rolled, Sleeve, Tucked
from mmvto_fast.data.procedural.canvas import MOTIFS, Colour, Fabric, blend

FAIREST_SKIN, DARKEST_SKIN = (255, 222, 196), (104, 64, 42)
HAIR_COLOURS = [(28, 24, 26), (78, 48, 30), (150, 70, 34), (222, 184, 108), (188, 188, 192)]


class Figure(NamedTuple):
    """A person. Keypoints do not depend on `build`, and hiding the upper garment hides the tattoo."""

    stature: float
    build: float  # scales the girth of torso and limbs
    skin: Colour
    hair: Colour
    hair_length: float
    shoes: Colour
    tattoo: Colour  # a band round one forearm
    tattoo_arm: int  # 0 right, 1 left


class Stance(NamedTuple):
    """A pose. A limb is the angles of its two bones, outwards from straight down; the right limb comes first."""

    shift: float
    lean: float
    head_tilt: float
    arms: tuple[tuple[float, float], ...]
    legs: tuple[tuple[float, float], ...]


class Garment(NamedTuple):
    """One piece of clothing. Each kind uses the measures that it has."""

    fabric: Fabric
    sleeve: Sleeve = Sleeve.SLEEVELESS
    neckline: float = 0.0  # its depth
    hem: float = 0.0  # of a bottom or dress: 0 at the hip, 1 at the knee, 2 at the ankle
    flare: float = 0.0  # of a skirt or dress; a bottom without any is a pair of trousers


class Styling(NamedTuple):
    """How an outfit is worn. A choice that the outfit does not offer, such as rolling short sleeves, has no effect."""

    rolled: bool = False
    tucked: bool = False
    closed: bool = False


class Outfit(NamedTuple):
    """A top and a bottom, or a dress with or without trousers; an outer top can go over either."""

    top: Garment | None = None
    outer: Garment | None = None
    bottom: Garment | None = None
    dress: Garment | None = None

    def only(self, kind: str) -> Outfit:
        """What goes into one of the model's garment slots. Top and outer top share one, as in a parse map."""
        slots = {
            "upper": Outfit(top=self.top, outer=self.outer),
            "lower": Outfit(bottom=self.bottom),
            "full": Outfit(dress=self.dress),
        }
        return slots[kind]

    @property
    def sleeved(self) -> Garment | None:
        """The garment whose sleeves show."""
        return self.outer or self.top or self.dress

    def layout(self, styling: Styling) -> Layout:
        """The answers of someone who sees the outfit worn this way."""
        rolled, tucked, closed = styling
        sleeve = self.sleeved.sleeve if self.sleeved else Sleeve.NOT_APPLICABLE
        roll = Rolled.YES if rolled else Rolled.NO
        tuck = Tucked.YES if tucked else Tucked.NO
        if self.outer and closed:
            tuck = Tucked.CANNOT_DETERMINE
        return Layout(
            sleeve=sleeve,
            rolled=roll if sleeve is Sleeve.LONG else Rolled.SLEEVE_NOT_LONG,
            tucked=tuck if self.top else Tucked.NO_TOP,
            outer=Outer.YES if self.outer else Outer.NO,
            closed=(Closed.YES if closed else Closed.NO) if self.outer else Closed.NO_OUTER_TOP,
        )


class Scene(NamedTuple):
    figure: Figure
    stance: Stance
    outfit: Outfit
    styling: Styling
    backdrop: Colour

    @property
    def layout(self) -> Layout:
        return self.outfit.layout(self.styling)


def random_scene(rng: Random, kinds: Collection[str]) -> Scene:
    """A dressed figure who wears, and shows, at least these kinds of garment."""
    outfit = random_outfit(rng, kinds)
    styling = Styling(rolled=rng.random() < 0.5, tucked=rng.random() < 0.5, closed=rng.random() < 0.4)
    backdrop = _random_colour(rng, saturation=(0, 0.08), value=(0.88, 0.98))
    return Scene(random_figure(rng), random_stance(rng), outfit, styling, backdrop)


def random_figure(rng: Random) -> Figure:
    return Figure(
        stature=rng.uniform(0.88, 1.0),
        build=rng.uniform(0.82, 1.25),
        skin=blend(FAIREST_SKIN, DARKEST_SKIN, rng.random()),
        hair=rng.choice(HAIR_COLOURS),
        hair_length=rng.uniform(0, 0.1),
        shoes=_random_colour(rng, saturation=(0, 0.7), value=(0.1, 0.4)),
        tattoo=_random_colour(rng, saturation=(0.7, 1), value=(0.25, 0.6)),
        tattoo_arm=rng.randrange(2),
    )


def random_stance(rng: Random) -> Stance:
    """The ranges keep the widest figure inside a 2:1 picture."""

    def arm() -> tuple[float, float]:
        hanging = rng.uniform(0.14, 0.34), rng.uniform(-0.05, 0.25)
        on_the_hip = rng.uniform(0.35, 0.6), rng.uniform(-0.8, -0.4)
        waving = rng.uniform(0.3, 0.42), rng.uniform(2.85, 3.0)
        return rng.choices([hanging, on_the_hip, waving], weights=[5, 3, 2])[0]

    def leg() -> tuple[float, float]:
        thigh = rng.uniform(0, 0.2)
        return thigh, thigh * rng.uniform(-0.3, 1)

    shift, lean, head_tilt = (rng.uniform(-limit, limit) for limit in (0.012, 0.05, 0.15))
    return Stance(shift, lean, head_tilt, (arm(), arm()), (leg(), leg()))


def random_outfit(rng: Random, kinds: Collection[str]) -> Outfit:
    jacket = Garment(_random_fabric(rng), Sleeve.LONG, neckline=0.03)
    if "full" not in kinds:
        flare = rng.uniform(0.01, 0.04) if rng.random() < 0.35 else 0
        hem = rng.uniform(0.6, 1.5) if flare or rng.random() < 0.3 else rng.uniform(1.7, 1.95)
        bottom = Garment(_random_fabric(rng), hem=hem, flare=flare)
        return Outfit(top=_random_top(rng), outer=jacket if rng.random() < 0.25 else None, bottom=bottom)
    # Trousers under a dress are long and the dress short, so that both show.
    trousers = Garment(_random_fabric(rng), hem=rng.uniform(1.7, 1.95)) if "lower" in kinds else None
    dress = _random_top(rng)._replace(hem=rng.uniform(0.6, 1.0 if trousers else 1.6), flare=rng.uniform(0.01, 0.045))
    return Outfit(outer=jacket if "upper" in kinds else None, bottom=trousers, dress=dress)


def _random_top(rng: Random) -> Garment:
    sleeve = rng.choice([Sleeve.SLEEVELESS, Sleeve.SHORT, Sleeve.MIDDLE, Sleeve.LONG, Sleeve.LONG])
    return Garment(_random_fabric(rng), sleeve, neckline=rng.uniform(0.015, 0.06))


def _random_fabric(rng: Random) -> Fabric:
    # Never grey, which is the colour of "nothing here".
    ground = _random_colour(rng, saturation=(0.4, 0.9), value=(0.35, 0.95))
    accent = blend(_random_colour(rng, (0.3, 1), (0.5, 1)), (0, 0, 0) if sum(ground) > 400 else (255, 255, 255), 0.6)
    # The finest pattern repeats every 2.5 pixels at a height of 64.
    return Fabric(ground, accent, rng.choice(list(MOTIFS)), period=rng.uniform(0.04, 0.075))


def _random_colour(rng: Random, saturation: tuple[float, float], value: tuple[float, float]) -> Colour:
    red, green, blue = colorsys.hsv_to_rgb(rng.random(), rng.uniform(*saturation), rng.uniform(*value))
    return round(255 * red), round(255 * green), round(255 * blue)
