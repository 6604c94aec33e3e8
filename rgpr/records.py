"""Everything that is fitted is a frozen record, so the same few functions serve them all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar, dataclass_transform

import torch
from torch import Tensor

from rgpr.precision import Place

T = TypeVar("T")
KINDS: dict[str, type] = {}  # All that a saved file can ask for, by name.


@dataclass_transform(frozen_default=True, eq_default=False)
class Record:
    """A frozen dataclass of tensors, plain values, lists, dictionaries and other records."""

    __match_args__: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False, repr=False)(cls)
        KINDS[cls.__name__] = cls

    def placed(self, place: Place) -> Any:
        """What a prediction needs of this record, in one type and on one device."""
        return type(self)(**placed(fields(self), place))


def storable(kind: type[T]) -> type[T]:
    """Let a saved file hold this kind of named tuple too."""
    KINDS[kind.__name__] = kind
    return kind


def fields(record: Any) -> dict[str, Any]:
    """A record's values, by name."""
    return {name: getattr(record, name) for name in record.__match_args__}


def placed(value: Any, place: Place) -> Any:
    """`Record.placed`, for anything that a record can hold."""
    if isinstance(value, Record):
        return value.placed(place)
    if isinstance(value, dict):
        return {name: placed(item, place) for name, item in value.items()}
    if isinstance(value, list):
        return [placed(item, place) for item in value]
    # Large products round by the layout in memory, so it is always that of a loaded model.
    return place(value).contiguous() if isinstance(value, Tensor) else value


def mapped(value: Any, function: Callable[[Tensor], Any]) -> Any:
    """A copy in which the function has replaced every tensor. Tuples stay as they are."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Record):
        return type(value)(**mapped(fields(value), function))
    if isinstance(value, dict):
        return {name: mapped(item, function) for name, item in value.items()}
    if isinstance(value, list):
        return [mapped(item, function) for item in value]
    return value


def tensors_of(value: Any) -> list[Tensor]:
    """Every tensor, in the order in which `mapped` meets them."""
    found: list[Tensor] = []
    mapped(value, found.append)
    return found


def joined(parts: Sequence[T]) -> T:
    """Records of successive batches as one, with each tensor joined along its rows."""
    columns = zip(*map(tensors_of, parts), strict=True)
    whole: T = mapped(parts[0], lambda _: torch.cat(next(columns)))
    return whole
