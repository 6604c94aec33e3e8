"""Which positions of a padded sequence are real."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rgpr.intake.data.inputs import Inputs, named
from rgpr.records import storable


@storable
class Rule(NamedTuple):
    """The input `name` is "equal" or "unequal" to `value` at real positions, or their "length"."""

    name: str
    kind: str
    value: int = 0


def real_positions(rules: Sequence[Rule], x: Inputs) -> Tensor | None:
    """By the first rule that applies: booleans (n, positions), lengths (n,), or None."""
    tensors = named(x)
    for name, kind, value in rules:
        if name in tensors and kind == "length":
            return tensors[name]
        if name in tensors and is_one_line(tensors[name]):
            marks = tensors[name].flatten(1)
            return marks == value if kind == "equal" else marks != value
    return None


def aligned(real: Tensor, device: torch.device, length: int, added: int = 0) -> Tensor:
    """As booleans (n, length), after the network has put `added` tokens of its own first."""
    real = real.to(device)
    if real.ndim == 1:
        return torch.arange(length, device=device) < real[:, None] + added
    if added:
        real = functional.pad(real, (added, 0), value=True)
    return real[:, :length]


def is_one_line(tensor: Tensor) -> bool:
    """Whether each row has one axis of positions, and otherwise only axes of size 1."""
    return tensor.ndim == 2 or (tensor.ndim > 2 and sum(n != 1 for n in tensor.shape[1:]) == 1)
