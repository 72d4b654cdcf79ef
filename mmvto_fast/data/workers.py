"""The one way in which this package starts loader workers."""

from typing import Any

from torch.utils.data import DataLoader, Dataset


def forked_loader(dataset: Dataset[Any], workers: int, **options: Any) -> DataLoader[Any]:
    """Forked workers share an open list. Python's default would pickle it, and run the caller's script again."""
    return DataLoader(dataset, num_workers=workers, multiprocessing_context="fork" if workers else None, **options)
