"""A batch of inputs: one tensor, or several, each with its place in the network's call."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

FIRST = "input"  # the name of the network's first argument. The others are "input:NAME".


@dataclass(frozen=True, eq=False)
class Nested:
    """Several tensors. Like one tensor, they have a length, and can be indexed by rows."""

    tensors: dict[str, Tensor]
    args: tuple[Any, ...]  # of the call, with each tensor's name in its place
    kwargs: dict[str, Any]

    def __len__(self) -> int:
        """The number of rows."""
        return len(next(iter(self.tensors.values())))

    def __getitem__(self, rows: slice | Tensor) -> Nested:
        """Those rows of every tensor."""
        return Nested({name: t[rows] for name, t in self.tensors.items()}, self.args, self.kwargs)


Inputs: TypeAlias = Tensor | Nested


def named(x: Inputs) -> dict[str, Tensor]:
    """The tensors by name."""
    return x.tensors if isinstance(x, Nested) else {FIRST: x}


def rows(x: Inputs) -> int:
    """The number of rows. Unlike `len`, this stays a symbol during an export."""
    return (next(iter(x.tensors.values())) if isinstance(x, Nested) else x).shape[0]


def mapped(x: Inputs, function: Callable[[str, Tensor], Tensor]) -> Inputs:
    """The same call, with `function(name, tensor)` in place of each tensor."""
    if not isinstance(x, Nested):
        return function(FIRST, x)
    return Nested({name: function(name, t) for name, t in x.tensors.items()}, x.args, x.kwargs)


def cloned(x: Inputs) -> Inputs:
    """A copy to keep, since a generator may fill the same tensors again."""
    return mapped(x, lambda _, tensor: tensor.clone())


def first_rows(examples: Iterator[tuple[Inputs, Tensor]], rows: int) -> list[tuple[Inputs, Tensor]]:
    """Take batches until they have that many rows, or there are no more."""
    taken = []
    for x, y in examples:
        taken.append((cloned(x), y.clone()))
        if (rows := rows - len(y)) <= 0:
            break
    return taken


def split(x: Inputs, size: int) -> Iterator[Inputs]:
    """At most `size` rows at a time."""
    return (x[start : start + size] for start in range(0, len(x), size))


def repeated(x: Inputs, size: int) -> Inputs:
    """The first `size` rows, starting over if there are fewer."""
    return x[torch.arange(size) % len(x)]


def arguments(x: Nested) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The positional and the keyword arguments of the network's call."""

    def fill(value: Any) -> Any:
        if isinstance(value, str) and value in x.tensors:
            return x.tensors[value]
        if isinstance(value, Mapping):
            return {key: fill(item) for key, item in value.items()}
        return type(value)(map(fill, value)) if type(value) in (tuple, list) else value

    return fill(x.args), fill(x.kwargs)


def plain_name(name: str) -> str:
    """A tensor's name as the user knows it."""
    return name.removeprefix(f"{FIRST}:")


def describe(x: Inputs) -> str:
    """For an error message."""
    if isinstance(x, Tensor):
        return f"inputs of shape {tuple(x.shape)}"
    parts = (f"{plain_name(name)} of shape {tuple(t.shape)}" for name, t in x.tensors.items())
    return f"the inputs ({', '.join(parts)})"


def is_flags(name: str, tensor: Tensor) -> bool:
    """Whether a further input holds only 0 and 1, or only 0 and −inf, as a mask does."""
    if name == FIRST:
        return False
    others = tensor[tensor != 0]
    return bool((others == 1).all() or (others == -torch.inf).all())
