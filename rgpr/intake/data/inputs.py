"""A batch of inputs: one tensor, or several, each with its place in the network's call."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from rgpr.records import Record

FIRST = "input"  # This names the network's first argument. The others are "input:NAME".
NO_GRAPHS = (
    "A batch of graphs whose nodes are joined along one axis is not supported: pad the graphs to "
    "one size, so that each is a row."
)


class Nested(Record):
    """Several tensors. Like one tensor, they have a length, and can be indexed by rows."""

    tensors: dict[str, Tensor]
    args: tuple[Any, ...]  # The call's, with each tensor's name in its place.
    kwargs: dict[str, Any]

    def __len__(self) -> int:
        return len(next(iter(self.tensors.values())))

    def __getitem__(self, rows: slice | Tensor) -> "Nested":
        chosen = {name: tensor[rows] for name, tensor in self.tensors.items()}
        return Nested(chosen, self.args, self.kwargs)

    def filled(self, slot: Any) -> Any:
        """The `args` or the `kwargs`, with the tensors in place of their names."""
        if isinstance(slot, str):
            return self.tensors.get(slot, slot)
        if isinstance(slot, Mapping):
            return {key: self.filled(item) for key, item in slot.items()}
        if type(slot) in (tuple, list):
            return type(slot)(map(self.filled, slot))
        return slot


Inputs: TypeAlias = Tensor | Nested
Example: TypeAlias = tuple[Inputs, Tensor]  # A batch with its targets.
Rows: TypeAlias = tuple[Inputs, Tensor | None]  # A batch that may lack them.


def named(x: Inputs) -> dict[str, Tensor]:
    """The tensors by name."""
    return x.tensors if isinstance(x, Nested) else {FIRST: x}


def shapes_of(x: Inputs) -> dict[str, list[int]]:
    """The shape of one row of each tensor."""
    return {name: list(tensor.shape[1:]) for name, tensor in named(x).items()}


def row_size(x: Inputs) -> int:
    """How many numbers one row has, and at least 1."""
    return max(1, sum(map(math.prod, shapes_of(x).values())))


def row_count(x: Inputs) -> int:
    """Unlike `len`, this stays a symbol during an export."""
    return next(iter(named(x).values())).shape[0]


def replaced(x: Inputs, function: Callable[[str, Tensor], Tensor]) -> Inputs:
    """The same call, with `function(name, tensor)` in place of each tensor."""
    if not isinstance(x, Nested):
        return function(FIRST, x)
    tensors = {name: function(name, tensor) for name, tensor in x.tensors.items()}
    return Nested(tensors, x.args, x.kwargs)


def split(x: Inputs, size: int) -> Iterator[Inputs]:
    """At most `size` rows at a time."""
    return (x[start : start + size] for start in range(0, len(x), size))


def repeated(x: Inputs, size: int) -> Inputs:
    """The first `size` rows, starting over if there are fewer."""
    return x[torch.arange(size) % len(x)]


def shortened(x: Inputs, length: int, to: int) -> Inputs:
    """With the second axis cut short, in every tensor in which it has this length."""
    return replaced(x, lambda _, t: t[:, :to] if t.shape[1:2] == (length,) else t)


def plain_name(name: str) -> str:
    """A tensor's name as the user knows it."""
    return name.removeprefix(f"{FIRST}:")


def describe(x: Inputs) -> str:
    """For an error message."""
    if isinstance(x, Tensor):
        return f"inputs of shape {tuple(x.shape)}"
    parts = (f"{plain_name(name)} of shape {tuple(t.shape)}" for name, t in x.tensors.items())
    return f"the inputs ({', '.join(parts)})"


def could_be_mask(name: str, tensor: Tensor) -> bool:
    """Whether it is a further input that holds only 0 and 1, or only 0 and −inf."""
    if name == FIRST:
        return False
    others = tensor[tensor != 0]
    return bool((others == 1).all() or (others == -torch.inf).all())
