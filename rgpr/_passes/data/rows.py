"""Data sets that give one example at a time, collected into batches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from rgpr._passes.data import arrays
from rgpr._passes.data.schema import Schema


def gives_examples(data: Any, schema: Schema) -> bool:
    """Tell a data set from an iterable of batches."""
    if isinstance(data, Dataset) or hasattr(data, "column_names"):  # the latter is Hugging Face's
        return True
    indexed = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    if not indexed or isinstance(data, Sequence | DataLoader):
        return False
    if not hasattr(data, "__iter__"):
        return True
    # Either could be indexed and iterated. In a batch, all parts have the same number of rows.
    shapes = _shapes(_with_tensors(data[0])) if len(data) else []
    fitted = [len(shape) for shape in schema.shapes.values()]
    uneven = () in shapes or len({shape[0] for shape in shapes}) > 1
    return uneven or (bool(fitted) and [len(shape) for shape in shapes[:1]] == fitted[:1])


def collected(data: Any, size: int, shuffle: torch.Generator | None) -> Iterator[Any]:
    """Batches of at most `size` examples. One ends early where the examples' shape changes.

    Padding them instead would need the network's own convention for it.
    """
    windows: Iterable[list[Any]]
    if isinstance(data, IterableDataset) or not hasattr(data, "__len__"):
        stream = iter(data)
        windows = iter(lambda: list(islice(stream, size)), [])
    else:  # A loader without a generator of its own would advance the global one.
        reorder, generator = shuffle is not None and len(data) > 0, shuffle or torch.Generator()
        windows = DataLoader(data, size, reorder, generator=generator, collate_fn=list)
    for window in windows:
        examples = [_with_tensors(example) for example in window]
        if shuffle is not None:  # the order is free, so like shapes can meet
            examples.sort(key=_shapes)
        for _, alike in groupby(examples, _shapes):
            yield _stacked(list(alike))


def _is_numeric(value: Any) -> bool:
    return arrays.is_numeric(value) or arrays.is_numbers([value])


def _is_container(value: Any) -> bool:
    return isinstance(value, Mapping | tuple | list)


def _parts(example: Any) -> Iterator[Any]:
    if _is_container(example):
        for item in example.values() if isinstance(example, Mapping) else example:
            yield from _parts(item)
    else:
        yield example


def _with_tensors(example: Any, top: bool = True) -> Any:
    if isinstance(example, Tensor):
        return example
    if isinstance(example, Mapping):
        return {key: _with_tensors(item, False) for key, item in example.items()}
    if _is_numeric(example) and not (top and isinstance(example, tuple | list)):
        return arrays.tensor(example, "example")
    if isinstance(example, tuple | list) and (top or any(map(_is_numeric, _parts(example)))):
        return tuple(_with_tensors(item, False) for item in example)
    return example if isinstance(example, str) else type(example).__name__  # for errors alone


def _shapes(example: Any) -> list[tuple[int, ...]]:
    return [tuple(part.shape) for part in _parts(example) if isinstance(part, Tensor)]


def _stacked(examples: Sequence[Any]) -> Any:
    first = examples[0]
    if isinstance(first, Tensor):
        return torch.stack(list(examples))
    if isinstance(first, dict):
        return {key: _stacked([example[key] for example in examples]) for key in first}
    if isinstance(first, tuple):
        return tuple(map(_stacked, zip(*examples, strict=True)))
    return list(examples)
