"""Reading every row of a DataLoader in its data set's order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.utils import data as loading
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, SequentialSampler

# A few rows from these may come in order by chance.
_RANDOM = (loading.RandomSampler, loading.SubsetRandomSampler, loading.WeightedRandomSampler)
_SHARED = ("collate_fn", "num_workers", "worker_init_fn", "multiprocessing_context", "timeout")


def in_order(loader: DataLoader[Any]) -> DataLoader[Any]:
    """A loader whose rows can be matched with their predictions. It drops none of them.

    They come in the data set's order, unless the sampler is a list that names each one.
    """
    if isinstance(loader.dataset, IterableDataset):
        return _like(loader, batch_size=loader.batch_size) if loader.drop_last else loader
    if type(loader.sampler) is SequentialSampler and _is_plain(loader):
        return _like(loader, batch_size=loader.batch_size) if _may_skip(loader) else loader
    batches = _indices(loader)
    rows = [row for batch in batches for row in batch]
    if isinstance(loader.sampler, Sequence) or isinstance(loader.batch_sampler, Sequence):
        return _with_batches(loader, batches)
    whole = sorted(rows) == list(range(len(loader.dataset)))  # type: ignore[arg-type]
    if not whole and (rows != sorted(rows) or isinstance(loader.sampler, _RANDOM)):
        raise ValueError(
            "This DataLoader shuffles, and draws only some of its rows, so the predictions could "
            "not be matched with them. Pass its data set, or a Subset of that."
        )
    return _with_batches(loader, batches if rows == sorted(rows) else _sorted(loader, rows))


def unshuffled(data: Any) -> Any:
    """A loader with the same rows in its data set's order, and any other data as they are."""
    if not isinstance(data, DataLoader) or isinstance(data.dataset, IterableDataset):
        return data
    if not _is_plain(data):
        return data
    rows = [row for batch in _indices(data) for row in batch]
    return _with_batches(data, _sorted(data, rows))


def _is_plain(loader: DataLoader[Any]) -> bool:
    """Whether any rows can share a batch. A batch sampler of the user's own may know better."""
    return loader.batch_size is not None or loader.batch_sampler is None


def _may_skip(loader: DataLoader[Any]) -> bool:
    return loader.drop_last or not loader.in_order


def _indices(loader: DataLoader[Any]) -> list[list[Any]]:
    """Of each batch in one pass, with an incomplete last one."""
    batches = loader.batch_sampler
    if batches is None:
        return [[index] for index in loader.sampler]
    if type(batches) is BatchSampler:
        batches = BatchSampler(batches.sampler, batches.batch_size, drop_last=False)
    return [list(batch) for batch in batches]


def _sorted(loader: DataLoader[Any], rows: list[Any]) -> list[list[Any]]:
    size = getattr(loader.batch_sampler, "batch_size", 1) if _is_plain(loader) else 1
    return list(BatchSampler(sorted(rows), size, drop_last=False))


def _with_batches(loader: DataLoader[Any], batches: list[list[Any]]) -> DataLoader[Any]:
    if loader.batch_sampler is None:  # each item of the data set is a batch already
        return _like(loader, batch_size=None, sampler=[index for (index,) in batches])
    return _like(loader, batch_sampler=batches)


def _like(loader: DataLoader[Any], **options: Any) -> DataLoader[Any]:
    shared = {name: getattr(loader, name) for name in _SHARED}
    return DataLoader(loader.dataset, **options, **shared)
