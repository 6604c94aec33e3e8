"""Data sets that give one example at a time, collected into batches."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from rgpr.intake.data import arrays
from rgpr.intake.data.schema import Schema


def gives_examples(data: Any, schema: Schema) -> bool:
    """Tell a data set from an iterable of batches. Hugging Face's have `column_names`."""
    if isinstance(data, Dataset) or hasattr(data, "column_names"):
        return True
    indexed = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    if not indexed or isinstance(data, Sequence | DataLoader):
        return False
    if not hasattr(data, "__iter__"):
        return True
    # Either could be indexed and iterated. In a batch, all parts have the same number of rows.
    shapes = _shapes(_converted(data[0])) if len(data) else []
    if () in shapes or len({shape[0] for shape in shapes}) > 1:
        return True
    fitted = list(schema.shapes.values())
    return bool(shapes and fitted) and len(shapes[0]) == len(fitted[0])


def collected(data: Any, size: int, shuffle: torch.Generator | None) -> Iterator[Any]:
    """Batches of at most `size` examples. One ends early where the examples' shape changes.

    Padding them instead would need the network's own convention for it.
    """
    windows: Iterable[list[Any]]
    if isinstance(data, IterableDataset) or not hasattr(data, "__len__"):
        stream = iter(data)
        windows = iter(lambda: list(islice(stream, size)), [])
    else:
        reorder = shuffle is not None and len(data) > 0
        generator = shuffle or torch.Generator()  # Or the loader would advance the global one.
        windows = DataLoader(data, size, reorder, generator=generator, collate_fn=list)
    for window in windows:
        examples = list(map(_converted, window))
        if shuffle is not None:  # The order is free, so examples of one shape can meet.
            examples.sort(key=_shapes)
        for _, alike in groupby(examples, _shapes):
            yield _stacked(list(alike))


def _is_numeric(value: Any) -> bool:
    return arrays.is_numeric(value) or arrays.is_numbers([value])


def _parts(example: Any) -> list[Any]:
    if isinstance(example, Mapping):
        example = list(example.values())
    if isinstance(example, tuple | list):
        return [part for item in example for part in _parts(item)]
    return [example]


def _converted(example: Any, *, whole: bool = True) -> Any:
    """With tensors for its numbers. A `whole` example that is a tuple stays one."""
    if isinstance(example, Tensor | str):
        return example
    if isinstance(example, Mapping):
        return {key: _converted(item, whole=False) for key, item in example.items()}
    is_tuple = isinstance(example, tuple | list)
    if _is_numeric(example) and not (whole and is_tuple):
        return arrays.tensor(example, "example")
    if is_tuple and (whole or any(map(_is_numeric, _parts(example)))):
        return tuple(_converted(item, whole=False) for item in example)
    return type(example).__name__  # Only an error message will need it.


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
