"""Whatever the user passes as data becomes a sequence of batches, each still in its own form."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import chain
from typing import Any, TypeAlias, TypeVar

import torch
from torch.utils.data import DataLoader

from rgpr.intake.data import datasets
from rgpr.intake.data.arrays import is_array, is_numbers
from rgpr.intake.data.binding import FORMS, Binder
from rgpr.progress import counted
from rgpr.torch_settings import callers_device

Data: TypeAlias = Any
"""A DataLoader, a Dataset, an iterable of batches, an (inputs, targets) pair, or inputs alone."""
T = TypeVar("T")
BATCH_SIZE = 128


def is_one_batch(data: Data, binder: Binder, *, with_targets: bool) -> bool:
    """Tell one batch, such as `(inputs, targets)`, from a sequence of batches."""
    if isinstance(data, Mapping) and any(hasattr(part, "column_names") for part in data.values()):
        raise TypeError(f"These data have the parts {list(data)}: pass one of them.")
    if not isinstance(data, tuple | list) or not data:
        return is_array(data) or isinstance(data, Mapping)
    first = data[0]
    if not is_array(first):  # These are nested inputs with their targets, or else batches.
        has_targets = len(data) > 1 and (is_array(data[1]) or is_numbers(data[1]))
        return has_targets and isinstance(first, Mapping | tuple | list)
    if with_targets or not all(map(is_array, data)) or len(data) == 1:
        return True
    # Only arrays are left, so their shapes must tell.
    rest = data[binder.leading_inputs(data) :]
    same_rows = all(part.shape[:1] == first.shape[:1] for part in data)
    one = same_rows and len(rest) < 2 and all(map(binder.could_be_targets, rest))
    several = binder.fewest_inputs() == 1 and all(part.ndim == first.ndim for part in data)
    if one and several and isinstance(data, list):
        raise ValueError(
            f"These {len(data)} arrays could be one batch, such as inputs and targets, or several "
            "batches of inputs. Pass one batch as a tuple (inputs, targets), and several as "
            "iter(batches)."
        )
    return one or not several


def batches_in(
    data: Data, binder: Binder, size: int, shuffle: torch.Generator | None, label: str
) -> tuple[Iterator[Any], int]:
    """Of data that are not one batch, and their number or 0.

    Only a data set's have this `size`, and are shuffled.
    """
    is_text = isinstance(data, str | bytes | os.PathLike)
    if not is_text and datasets.gives_examples(data, binder.schema):
        total = math.ceil(len(data) / size) if isinstance(data, Sized) else 0
        return counted(datasets.collected(data, size, shuffle), total or None, label), total
    if is_text or not isinstance(data, Iterable):
        raise TypeError(f"Data must be {FORMS}, not {type(data).__name__}.")
    sized = isinstance(data.dataset if isinstance(data, DataLoader) else data, Sized)
    total = len(data) if sized else 0  # type: ignore[arg-type]
    return counted(_as_the_caller(data), total or None, label), total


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


def no_rows(data: Data) -> ValueError:
    """The error for data that gave none."""
    if isinstance(data, Iterator):
        return ValueError(
            "The data are empty: this generator is already used up. "
            "Pass a fresh one, a list of batches or a DataLoader."
        )
    return ValueError("The data are empty: pass at least one example.")


def repeatable(data: Data) -> Data:
    """Make data fit for several passes, by keeping a generator's batches in memory."""
    return (list(data) or data) if isinstance(data, Iterator) else data


def peeked(items: Iterator[T]) -> tuple[T, Iterator[T]]:
    """The first item, and an iterator that still starts with it."""
    first = next(items)
    return first, chain(iter([first]), items)
