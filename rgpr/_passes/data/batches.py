"""The one way to read data: whatever the user passes becomes checked batches of tensors."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from rgpr._core import progress
from rgpr._core.arguments import name_rows
from rgpr._core.context import callers_device
from rgpr._core.precision import surely_finite
from rgpr._passes.data import arrays, binding, loaders, nested, rows
from rgpr._passes.data.arrays import is_array, is_numbers
from rgpr._passes.data.nested import Inputs
from rgpr._passes.data.schema import Schema

Data: TypeAlias = Any
"""A DataLoader, a Dataset, an iterable of batches, an (inputs, targets) pair, or inputs alone."""

BATCH_SIZE = 128


def inputs(
    data: Data, batch_size: int = BATCH_SIZE, schema: Schema | None = None
) -> Iterator[Inputs]:
    """Yield the inputs, at most `batch_size` rows at a time."""
    for x, _, _ in _read(data, batch_size, schema or Schema()):
        yield x


def to_predict(data: Data, batch_size: int, schema: Schema) -> Iterator[tuple[Inputs, Any]]:
    """The same, each with its index if it was a DataFrame.

    No row is dropped or moved, there may be none, and `schema` learns nothing.
    """
    if isinstance(data, DataLoader):
        data = loaders.in_order(data)
    for x, _, index in _read(data, batch_size, schema, predicting=True):
        yield x, index


def examples(
    data: Data,
    batch_size: int = BATCH_SIZE,
    schema: Schema | None = None,
    *,
    shuffle: torch.Generator | None = None,
    optional: bool = False,
    numbered: binding.Numbered | None = None,
) -> Iterator[tuple[Inputs, Tensor]]:
    """Yield (inputs, targets). `shuffle` reorders tensors and Datasets; loaders keep their own.

    If the targets are `optional` and missing, a tensor of no columns stands for them.
    """
    schema = schema or Schema()
    wanted = schema.family.has_targets or not optional
    for x, y, _ in _read(data, batch_size, schema, wanted, optional, shuffle, numbered):
        yield x, torch.empty(len(x), 0) if y is None else y


def given(targets: Tensor) -> Tensor | None:
    """None for the tensor that stands for missing targets."""
    return None if targets.shape[1:] == (0,) else targets


def repeatable(data: Data) -> Data:
    """Make `data` fit for several passes, by keeping a one-shot iterator's batches in memory."""
    return (list(data) or data) if isinstance(data, Iterator) else data


def _read(
    data: Data,
    batch_size: int,
    schema: Schema,
    with_targets: bool = False,
    optional: bool = False,
    shuffle: torch.Generator | None = None,
    numbered: binding.Numbered | None = None,
    *,
    predicting: bool = False,
) -> Iterator[tuple[Inputs, Tensor | None, Any]]:
    """Yield the inputs, any targets, and when `predicting` the index of any DataFrame."""
    if not isinstance(batch_size, int) or batch_size < 1:
        raise ValueError(f"batch_size must be a positive integer, not {batch_size!r}")
    whole = _is_one_batch(data, schema, with_targets and (isinstance(data, tuple) or not optional))
    done, last = 0, None
    for batch in [data] if whole else _source(data, batch_size, schema, shuffle):
        x, y = binding.bind(
            batch,
            schema,
            with_targets=with_targets,
            remember=not predicting,
            optional=optional,
            numbered=numbered,
        )
        index = arrays.index_of(batch) if predicting else None
        last = x, y, index
        if y is not None:
            require_finite(y, "targets", done)
        x, size = x if predicting else nested.mapped(x, lambda _, t: t.detach()), len(x)
        done += size
        order = torch.randperm(size, generator=shuffle) if whole and shuffle else None
        if order is None and 0 < size <= batch_size:
            yield x, y, index
            continue
        starts = range(0, size, batch_size)
        for start in progress.counted(starts, len(starts), "batch"):
            span = slice(start, start + batch_size)
            take = span if order is None else order[span]
            yield x[take], None if y is None else y[take], None if index is None else index[span]
    if last is None and isinstance(data, Iterator):
        raise ValueError(
            "The data are empty: this generator is already used up. "
            "Pass a fresh one, a list of batches or a DataLoader."
        )
    if done == 0:
        if last is None or not predicting:
            raise ValueError("The data are empty: pass at least one example.")
        yield last


def _is_one_batch(data: Data, schema: Schema, with_targets: bool) -> bool:
    """Tell one batch, such as `(inputs, targets)`, from a sequence of batches."""
    if is_array(data):
        return True
    if isinstance(data, Mapping):
        if any(hasattr(part, "column_names") for part in data.values()):
            raise TypeError(f"These data have the parts {list(data)}: pass one of them.")
        return True
    if not isinstance(data, tuple | list) or not data:
        return False
    first = data[0]
    if not is_array(first):  # nested inputs with their targets, or else batches
        targets = len(data) > 1 and (is_array(data[1]) or is_numbers(data[1]))
        return targets and isinstance(first, Mapping | tuple | list)
    if with_targets or not all(map(is_array, data)) or len(data) == 1:
        return True
    # Only arrays are left, so their shapes must tell.
    inputs = binding.leading_inputs(data, schema, with_targets=False)
    together = all(part.shape[:1] == first.shape[:1] for part in data)
    rest = data[inputs:]
    one = together and len(rest) < 2 and all(binding.could_be_targets(y, schema) for y in rest)
    several = binding.fewest_inputs(schema) == 1 and all(part.ndim == first.ndim for part in data)
    if one and several and isinstance(data, list):
        raise ValueError(
            f"These {len(data)} arrays could be one batch, such as inputs and targets, or several "
            "batches of inputs. Pass one batch as a tuple (inputs, targets), and several as "
            "iter(batches)."
        )
    return one or not several


def _source(
    data: Data, batch_size: int, schema: Schema, shuffle: torch.Generator | None
) -> Iterable[Any]:
    text = isinstance(data, str | bytes | os.PathLike)
    if not text and rows.gives_examples(data, schema):
        total = -(-len(data) // batch_size) if isinstance(data, Sized) else None
        return progress.counted(rows.collected(data, batch_size, shuffle), total, "batch")
    if text or not isinstance(data, Iterable):
        raise TypeError(f"Data must be {binding.KINDS}, not {type(data).__name__}.")
    sized = isinstance(data.dataset if isinstance(data, DataLoader) else data, Sized)
    return progress.counted(_as_the_caller(data), len(data) if sized else None, "batch")  # type: ignore[arg-type]


def _as_the_caller(batches: Iterable[Any]) -> Iterator[Any]:
    """Run the user's loader under the user's default device, which its generator must match."""
    with callers_device():
        stream = iter(batches)
    while True:
        with callers_device():
            batch = next(stream, StopIteration)
        if batch is StopIteration:
            return
        yield batch


def require_finite(values: Tensor, what: str, offset: int) -> None:
    """Name the rows that hold NaN or inf. `offset` is the first row's number."""
    if not values.is_floating_point() or surely_finite(values):
        return
    bad = ~values.isfinite().reshape(len(values), -1).all(dim=1)
    if bad.any():
        raise ValueError(
            f"The {what} contain NaN or inf in {name_rows(bad, offset)} (counted from 0): "
            "remove or impute those values."
        )
