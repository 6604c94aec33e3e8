"""Reading every row of a DataLoader in a known order, as a prediction must."""

from __future__ import annotations

from typing import Any

from torch.utils import data
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

# Any other sampler is random if two passes differ. With very few rows they might not.
_RANDOM = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


def in_order(loader: DataLoader[Any]) -> DataLoader[Any]:
    """A loader that drops no row. If the given one shuffles, it has its data set's order."""
    options: dict[str, Any] = {"batch_size": loader.batch_size}
    if not isinstance(loader.dataset, IterableDataset):
        batches = _indices(loader)
        if isinstance(loader.sampler, _RANDOM) or batches != _indices(loader):
            batches = _sorted(batches, len(loader.dataset))  # type: ignore[arg-type]
        elif not getattr(loader.batch_sampler, "drop_last", False) and loader.in_order:
            return loader
        options = {"batch_sampler": batches}
        if loader.batch_sampler is None:  # each item of the data set is a batch already
            options = {"batch_size": None, "sampler": [index for (index,) in batches]}
    elif not loader.drop_last:
        return loader
    shared = ("collate_fn", "num_workers", "worker_init_fn", "multiprocessing_context", "timeout")
    return DataLoader(loader.dataset, **options, **{name: getattr(loader, name) for name in shared})


def _indices(loader: DataLoader[Any]) -> list[list[Any]]:
    """Of each batch in one pass, with an incomplete last one."""
    batches = loader.batch_sampler
    if batches is None:
        return [[index] for index in loader.sampler]
    if type(batches) is BatchSampler:
        batches = BatchSampler(batches.sampler, batches.batch_size, drop_last=False)
    return [list(batch) for batch in batches]


def _sorted(batches: list[list[Any]], rows: int) -> list[list[Any]]:
    indices = sorted(index for batch in batches for index in batch)
    if indices != list(range(rows)):
        raise ValueError(
            "This DataLoader shuffles, and draws only some of its rows, so the predictions could "
            "not be matched with them. Pass its data set, or a Subset of that."
        )
    return list(BatchSampler(indices, max(map(len, batches)), drop_last=False))
