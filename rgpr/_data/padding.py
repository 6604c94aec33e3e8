"""Which positions of a padded sequence are real."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rgpr._data import nested
from rgpr._data.nested import Inputs

_ATTENTION_MASK = f"{nested.FIRST}:attention_mask"


class Rule(NamedTuple):
    """The input `name` is "equal" or "unequal" to `value` at real positions, or their "length"."""

    name: str
    kind: str
    value: int = 0


def find(x: Inputs, padding_ids: Mapping[str, int]) -> list[Rule]:
    """The ways in which inputs like `x` may mark their padding, the surest first."""
    first, *_ = tensors = nested.named(x)
    others = {name: t for name, t in tensors.items() if name != first or nested.is_mask(name)}
    masks = sorted(
        (name for name, t in others.items() if _could_be_mask(name, t)),
        key=lambda name: not nested.is_mask(name),
    )
    lengths = [name for name, t in others.items() if nested.is_length(name) and t.ndim == 1]
    return [
        Rule(_ATTENTION_MASK, "unequal"),
        *(Rule(name, _polarity(name, tensors[name].flatten(1))) for name in masks),
        *(Rule(name, "length") for name in lengths),
        *(Rule(name, "unequal", value) for name, value in padding_ids.items()),
    ]


def real_positions(rules: Sequence[Rule], x: Inputs) -> Tensor | None:
    """By the first rule that applies: booleans (n, positions), lengths (n,), or None."""
    tensors = nested.named(x)
    for name, kind, value in rules:
        if name in tensors and (kind == "length" or _is_one_line(tensors[name])):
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


def _is_one_line(tensor: Tensor) -> bool:
    return tensor.ndim == 2 or (tensor.ndim > 2 and sum(n != 1 for n in tensor.shape[1:]) == 1)


def _could_be_mask(name: str, tensor: Tensor) -> bool:
    if not _is_one_line(tensor) or any(word in name for word in ("type", "segment", "position")):
        return False
    binary = not tensor.is_floating_point() and bool(((tensor == 0) | (tensor == 1)).all())
    return binary or nested.is_mask(name)


def _polarity(name: str, mask: Tensor) -> str:
    """Hugging Face marks the real positions, and torch's own layers mark the padding."""
    marked = mask != 0
    unpadded = marked[(marked == marked[:, :1]).all(dim=1)]
    if len(unpadded):
        real = unpadded[:, 0].float().mean().item() >= 0.5
    else:  # most tokenizers pad on the right
        real = "pad" not in name and marked[:, 0].float().mean().item() >= 0.5
    return "unequal" if real else "equal"
