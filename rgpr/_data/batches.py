"""The one way to read data: whatever the user passes becomes checked batches of tensors."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from rgpr._core.precision import surely_finite

Data: TypeAlias = Any
"""A DataLoader, a Dataset, an iterable of batches, an (inputs, targets) pair, or inputs alone."""

BATCH_SIZE = 128
_INPUT_KEYS = ("inputs", "input", "x", "images", "image", "img", "pixel_values", "features")
_TARGET_KEYS = ("targets", "target", "y", "labels", "label")
_KINDS = "a DataLoader, a Dataset, an iterable of batches or an (inputs, targets) pair"


def inputs(data: Data, batch_size: int = BATCH_SIZE, *, empty: bool = False) -> Iterator[Tensor]:
    """Yield the inputs, at most `batch_size` rows at a time; `empty` lets them have no rows."""
    for x, _ in _read(data, batch_size, with_targets=False, empty=empty):
        yield x


def examples(
    data: Data, batch_size: int = BATCH_SIZE, *, shuffle: torch.Generator | None = None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield (inputs, targets). `shuffle` reorders tensors and Datasets; loaders keep their own."""
    for x, y in _read(data, batch_size, with_targets=True, shuffle=shuffle):
        assert y is not None
        yield x, y


def repeatable(data: Data) -> Data:
    """Make `data` fit for several passes, by keeping a one-shot iterator's batches in memory."""
    return (list(data) or data) if isinstance(data, Iterator) else data


def name_rows(bad: Tensor, offset: int = 0) -> str:
    """Name the first few rows at which the mask `bad` is set."""
    rows = (bad.nonzero().flatten() + offset).tolist()
    more = f" and {len(rows) - 8} more" if len(rows) > 8 else ""
    return f"row{'s' * (len(rows) > 1)} {', '.join(map(str, rows[:8]))}{more}"


def _read(
    data: Data,
    batch_size: int,
    *,
    with_targets: bool,
    empty: bool = False,
    shuffle: torch.Generator | None = None,
) -> Iterator[tuple[Tensor, Tensor | None]]:
    if not isinstance(batch_size, int) or batch_size < 1:
        raise ValueError(f"batch_size must be a positive integer, not {batch_size!r}")
    whole = _is_one_batch(data, with_targets)
    rows, last = 0, None
    for batch in [data] if whole else _source(data, batch_size, shuffle):
        x, y = last = _unpack(batch, with_targets)
        _require_finite(x, "inputs", rows)
        if y is not None:
            _require_finite(y, "targets", rows)
        rows += len(x)
        order = torch.randperm(len(x), generator=shuffle) if whole and shuffle else None
        for start in range(0, len(x), batch_size):
            span = slice(start, start + batch_size)
            take = span if order is None else order[span]
            yield x[take], None if y is None else y[take]
    if last is None and isinstance(data, Iterator):
        raise ValueError(
            "The data are empty: this generator is already used up. "
            "Pass a fresh one, a list of batches or a DataLoader."
        )
    if rows == 0:
        if last is None or not empty:
            raise ValueError("The data are empty: pass at least one example.")
        yield last


def _is_array(value: object) -> bool:
    return isinstance(value, Tensor) or hasattr(value, "__array__")


def _is_one_batch(data: Data, with_targets: bool) -> bool:
    """Tell `(inputs, targets)` from a list of batches of inputs, whose rows all look alike."""
    if _is_array(data) or isinstance(data, Mapping):
        return True
    if not isinstance(data, tuple | list) or not data or not _is_array(data[0]):
        return False
    if with_targets or any(not _is_array(b) or b.shape[1:] != data[0].shape[1:] for b in data):
        return True
    if len(data) != 2 or data[0].ndim > 2 or len(data[0]) != len(data[1]) or _adjacent(*data):
        return False
    if isinstance(data, list):
        raise ValueError(
            "A list of two arrays of one shape could be inputs and targets, or two batches of "
            "inputs. Pass a tuple (inputs, targets), or join the batches."
        )
    return True


def _adjacent(first: Any, second: Any) -> bool:
    """Whether the two are successive pieces of one tensor, as `split` makes them."""
    tensors = isinstance(first, Tensor) and isinstance(second, Tensor)
    if not tensors or first.untyped_storage().data_ptr() != second.untyped_storage().data_ptr():
        return False
    return bool(second.storage_offset() == first.storage_offset() + len(first) * first.stride(0))


def _source(data: Data, batch_size: int, shuffle: torch.Generator | None) -> Iterable[Any]:
    indexed = hasattr(data, "__getitem__") and not isinstance(data, Iterable)
    if isinstance(data, Dataset) or (indexed and hasattr(data, "__len__")):
        reorder = shuffle is not None and not isinstance(data, IterableDataset) and len(data) > 0
        # A loader without a generator of its own would advance the global one.
        return DataLoader(data, batch_size, reorder, generator=shuffle or torch.Generator())
    if isinstance(data, str | bytes | os.PathLike) or not isinstance(data, Iterable):
        raise TypeError(f"Data must be {_KINDS}, not {type(data).__name__}.")
    return data


def _unpack(batch: Any, with_targets: bool) -> tuple[Tensor, Tensor | None]:
    if isinstance(batch, Mapping):
        raw, target = _from_mapping(batch)
    elif isinstance(batch, tuple | list) and batch:
        raw, target = batch[0], batch[1] if len(batch) > 1 else None
    else:
        raw, target = batch, None
    if not _is_array(raw):
        raise TypeError(
            f"Inputs must be one tensor or array, not {type(raw).__name__}. Pass {_KINDS}."
        )
    x = _tensor(raw, "inputs")
    if x.ndim == 0:
        raise ValueError("The inputs have no batch dimension: their shape must be (rows, ...).")
    if not with_targets:
        return x, None
    if target is None:
        raise ValueError(f"The data have inputs but no targets. Pass {_KINDS}.")
    y = _tensor(target, "targets")
    if y.ndim == 0 or len(y) != len(x):
        raise ValueError(
            f"Inputs of shape {tuple(x.shape)} came with targets of shape {tuple(y.shape)}: "
            "a batch needs one target per row. Put single examples in a Dataset or a DataLoader."
        )
    return x, y


def _from_mapping(batch: Mapping[str, Any]) -> tuple[Any, Any]:
    target = next((key for key in _TARGET_KEYS if key in batch), None)
    known = [key for key in _INPUT_KEYS if key in batch]
    candidates = known or [key for key in batch if key != target and _is_array(batch[key])]
    if len(candidates) != 1:
        raise ValueError(
            f"Cannot tell which of the keys {list(batch)} holds the inputs. "
            "Name them 'inputs' and 'targets', or yield (inputs, targets) tuples."
        )
    return batch[candidates[0]], None if target is None else batch[target]


def _tensor(value: Any, what: str) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach()
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"The {what} must be numbers, not {array.dtype}: encode them first.")
    native = array.dtype.newbyteorder("=")
    return torch.from_numpy(np.require(array, native, ["C_CONTIGUOUS", "WRITEABLE"]))


def _require_finite(values: Tensor, what: str, offset: int) -> None:
    if not values.is_floating_point() or surely_finite(values):
        return
    bad = ~values.isfinite().reshape(len(values), -1).all(dim=1)
    if bad.any():
        raise ValueError(
            f"The {what} contain NaN or inf in {name_rows(bad, offset)} (counted from 0): "
            "remove or impute those values."
        )
