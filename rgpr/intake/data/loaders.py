"""Reading every row of a DataLoader in its data set's order."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from torch.utils import data as loading
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, SequentialSampler

_Loader: TypeAlias = DataLoader[Any]
# A few rows from these may come in order by chance.
_RANDOM = (loading.RandomSampler, loading.SubsetRandomSampler, loading.WeightedRandomSampler)
_SHARED = ("collate_fn", "num_workers", "worker_init_fn", "multiprocessing_context", "timeout")


def in_order(loader: _Loader) -> _Loader:
    """A loader whose rows can be matched with their predictions. It drops none of them.

    They come in the data set's order, unless the sampler is a list that names each one.
    """
    if isinstance(loader.dataset, IterableDataset):
        return _like(loader, batch_size=loader.batch_size) if loader.drop_last else loader
    if type(loader.sampler) is SequentialSampler and _is_plain(loader):
        whole = loader.in_order and not loader.drop_last
        return loader if whole else _like(loader, batch_size=loader.batch_size)
    batches = _row_numbers(loader)
    rows = [row for batch in batches for row in batch]
    if isinstance(loader.sampler, Sequence) or isinstance(loader.batch_sampler, Sequence):
        return _with_batches(loader, batches)
    whole = sorted(rows) == list(range(len(loader.dataset)))  # type: ignore[arg-type]
    if not whole and (rows != sorted(rows) or isinstance(loader.sampler, _RANDOM)):
        raise ValueError(
            "This DataLoader shuffles, and draws only some of its rows, so the predictions could "
            "not be matched with them. Pass its data set, or a Subset of that."
        )
    return _with_batches(loader, batches if rows == sorted(rows) else _sorted(loader, batches))


def unshuffled(data: Any) -> Any:
    """A loader with the same rows in its data set's order, and any other data as they are."""
    indexed = isinstance(data, DataLoader) and not isinstance(data.dataset, IterableDataset)
    if not indexed or not _is_plain(data):
        return data
    return _with_batches(data, _sorted(data, _row_numbers(data)))


def _is_plain(loader: _Loader) -> bool:
    """Whether any rows can share a batch. A batch sampler of the user's own may know better."""
    return loader.batch_size is not None or loader.batch_sampler is None


def _row_numbers(loader: _Loader) -> list[list[Any]]:
    """Of each batch in one pass, with an incomplete last one."""
    batches = loader.batch_sampler
    if batches is None:
        return [[index] for index in loader.sampler]
    if type(batches) is BatchSampler:
        batches = BatchSampler(batches.sampler, batches.batch_size, drop_last=False)
    return [list(batch) for batch in batches]


def _sorted(loader: _Loader, batches: list[list[Any]]) -> list[list[Any]]:
    rows = sorted(row for batch in batches for row in batch)
    size = getattr(loader.batch_sampler, "batch_size", 1) if _is_plain(loader) else 1
    return list(BatchSampler(rows, size, drop_last=False))


def _with_batches(loader: _Loader, batches: list[list[Any]]) -> _Loader:
    if loader.batch_sampler is None:  # Each item of the data set is a batch already.
        return _like(loader, batch_size=None, sampler=[index for (index,) in batches])
    return _like(loader, batch_sampler=batches)


def _like(loader: _Loader, **options: Any) -> _Loader:
    shared = {name: getattr(loader, name) for name in _SHARED}
    return DataLoader(loader.dataset, **options, **shared)
