"""A data set of drawn figures, whose keypoints, parse maps and layouts are exact."""

from __future__ import annotations

from collections.abc import Collection
from random import Random

from mmvto_fast.data.batch import Example, ExampleDataset
from mmvto_fast.data.errors import NoSuchSplit
from mmvto_fast.data.preprocess import prepare
from mmvto_fast.data.preprocess.photos import GREY, GarmentPhoto, PersonPhoto
from mmvto_fast.data.procedural.drawing import draw_lay_flat, draw_person
from mmvto_fast.data.procedural.scene import Outfit, Scene, Styling, random_figure, random_scene, random_stance
from mmvto_fast.model.conditions import GARMENT_KINDS

# The default mix: 40% one garment, 45% two and 15% three.
KINDS_WEIGHTS = {
    ("upper",): 20,
    ("lower",): 10,
    ("full",): 10,
    ("upper", "lower"): 35,
    ("upper", "full"): 5,
    ("lower", "full"): 5,
    ("upper", "lower", "full"): 15,
}
WORN_SHARE = 0.4  # of garments are shown on another figure, and the rest laid flat
SPLIT_LENGTHS = {"train": 100_000, "test_paired": 1_000, "test": 1_000}
# Shapes have hard edges. Drawing them at up to twice the size, and 256 pixels at least, lets framing smooth them.
MIN_DRAWN_HEIGHT, MAX_DOUBLED_HEIGHT = 256, 1024


class Procedural(ExampleDataset):
    """Item i is a pure function of (seed, split, i), and shows the same scene at every resolution.

    Args:
        resolution: (height, width).
        split: "train", "test_paired" or "test". Each has its own random streams, and so its own figures and garments.
        seed: picks another set of items.
        kinds: the garments that every item has, of "upper", "lower" and "full". By default one, two or three.
    """

    def __init__(
        self, resolution: tuple[int, int], split: str = "train", seed: int = 0, kinds: Collection[str] | None = None
    ) -> None:
        super().__init__(resolution, split)
        if split not in SPLIT_LENGTHS:
            raise NoSuchSplit("procedural", f"has no {split} split")
        if kinds is not None and not set(kinds) <= set(GARMENT_KINDS):
            raise ValueError(f"kinds must be a collection of {GARMENT_KINDS}, got {kinds!r}")
        self.seed = seed
        self.kinds = kinds
        height = resolution[0]
        self._drawn_height = max(MIN_DRAWN_HEIGHT, height, min(2 * height, MAX_DOUBLED_HEIGHT))

    def __len__(self) -> int:
        return SPLIT_LENGTHS[self.split]

    def __getitem__(self, index: int) -> Example:
        return self.render(self.scene(index), index)

    def scene(self, index: int) -> Scene:
        """What item `index` shows."""
        return random_scene(self._stream(index, "scene"), self._kinds_of(index))

    def render(self, scene: Scene, index: int) -> Example:
        """Item `index` with this scene in place of its own: the same garment slots, photographed the same way."""
        return prepare(self.person(scene), self.garments(scene.outfit, index), scene.layout, self.resolution)

    def person(self, scene: Scene) -> PersonPhoto:
        return draw_person(scene, self._drawn_height)

    def garments(self, outfit: Outfit, index: int) -> dict[str, GarmentPhoto]:
        """The outfit's pieces for the slots of item `index`, each laid flat or worn as that item's is."""
        return {
            kind: self._photograph(outfit.only(kind), kind, self._stream(index, kind)) for kind in self._kinds_of(index)
        }

    def _stream(self, index: int, purpose: str) -> Random:
        if not -len(self) <= index < len(self):
            raise IndexError(f"index {index} is out of range for {len(self)} items")
        # Random hashes a string seed with SHA-512, so every process gets the same stream.
        return Random(f"{self.seed}/{self.split}/{index % len(self)}/{purpose}")

    def _kinds_of(self, index: int) -> Collection[str]:
        if self.kinds is not None:
            return self.kinds
        return self._stream(index, "kinds").choices(list(KINDS_WEIGHTS), list(KINDS_WEIGHTS.values()))[0]

    def _photograph(self, clothes: Outfit, kind: str, rng: Random) -> GarmentPhoto:
        if not any(clothes):
            raise ValueError(f"the scene's outfit has no {kind} garment, which this item needs")
        if rng.random() >= WORN_SHARE:
            return draw_lay_flat(clothes, self._drawn_height)
        # The wearer styles it their own way, so only `Conditions.layout` tells the model how the target wears it.
        styling = Styling(rolled=rng.random() < 0.5)
        wearer = Scene(random_figure(rng), random_stance(rng), clothes, styling, backdrop=GREY)
        return draw_person(wearer, self._drawn_height).garment(kind)
