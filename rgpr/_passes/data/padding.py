"""Which positions of a padded sequence are real."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rgpr._passes.data import nested
from rgpr._passes.data.nested import Inputs


class Rule(NamedTuple):
    """The input `name` is "equal" or "unequal" to `value` at real positions, or their "length"."""

    name: str
    kind: str
    value: int = 0


def real_positions(rules: Sequence[Rule], x: Inputs) -> Tensor | None:
    """By the first rule that applies: booleans (n, positions), lengths (n,), or None."""
    tensors = nested.named(x)
    for name, kind, value in rules:
        if name in tensors and (kind == "length" or is_one_line(tensors[name])):
            if kind == "length":
                return tensors[name]
            marks = tensors[name].flatten(1)
            return marks == value if kind == "equal" else marks != value
    return None


def aligned(real: Tensor, like: Tensor, length: int, added: int) -> Tensor:
    """(n, length) booleans on the device of `like`, after the network put `added` tokens first."""
    real = real.to(like.device)
    if real.ndim == 1:
        return torch.arange(length, device=like.device) < real[:, None] + added
    return (functional.pad(real, (added, 0), value=True) if added else real)[:, :length]


def is_one_line(tensor: Tensor) -> bool:
    """Whether each row has one axis of positions, and otherwise only axes of size 1."""
    return tensor.ndim == 2 or (tensor.ndim > 2 and sum(n != 1 for n in tensor.shape[1:]) == 1)
