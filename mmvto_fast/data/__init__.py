"""Training data: readers, the preprocessing that they share, and drawn figures that need no download."""

from mmvto_fast.data.batch import Batch, Example, ExampleDataset, collate
from mmvto_fast.data.errors import DataError, NoSuchSplit
from mmvto_fast.data.layout.captions import layout_caption
from mmvto_fast.data.layout.questions import Layout, overlaid
from mmvto_fast.data.layout.text import parse_layout
from mmvto_fast.data.procedural.dataset import Procedural
from mmvto_fast.data.sheet import contact_sheet
from mmvto_fast.data.sources.listing import FileDataset
from mmvto_fast.data.sources.opening import open_dataset

__all__ = [
    "Batch",
    "DataError",
    "Example",
    "ExampleDataset",
    "FileDataset",
    "Layout",
    "NoSuchSplit",
    "Procedural",
    "collate",
    "contact_sheet",
    "layout_caption",
    "open_dataset",
    "overlaid",
    "parse_layout",
]
