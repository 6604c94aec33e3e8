"""Ranks among held-out scores: split conformal prediction.

If a new input and the m held-out ones come from one distribution, its score is equally likely to
take any of the m + 1 ranks. Every level follows from that alone. A tie counts in the new input's
favour, so ties can only make a decision more cautious.

An input may have several scores: one for each position, or for each of its true labels. They are
not independent, so together they get the weight of one. A level then bounds the expected share of
an input's scores that are missed. That is conformal risk control (Angelopoulos et al., 2024).
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

ROUNDING = 1e-5  # scores this close are tied: one row gets them in different batches
_COMPARED = 16  # scores at each step of an exported search


def tails(owners: Tensor) -> Tensor:
    """The weight of sorted scores from each place onwards, given the input that each belongs to."""
    weights = 1 / owners.bincount()[owners].double()
    return functional.pad(weights.flip(0).cumsum(0).flip(0), (0, 1))


def threshold(scores: Tensor, owners: Tensor, inputs: int, level: float, spare: int = 1) -> Tensor:
    """What a new input's scores stay within at least this often, given sorted ones of `inputs`.

    It leaves room for `spare` more inputs to be missed: the new one itself.
    """
    missed = (inputs + 1) * (1 - level) - spare + 1e-9  # the weight that may lie above it
    found = scores[int((tails(owners)[1:] > max(missed, 0)).sum())]
    return found + ROUNDING * found.abs().minimum((1 + found).abs())


def table(scores: Tensor, owners: Tensor) -> tuple[Tensor, Tensor]:
    """The scores in order, and the p-value of a new one below, between and above them."""
    scores, order = scores.sort()
    p_values = (1 + tails(owners[order])) / (1 + len(owners.unique()))
    return scores + ROUNDING * scores.abs(), p_values


def search(scores: Tensor, values: Tensor) -> Tensor:
    """How many of the sorted scores are below each value."""
    if not (torch.compiler.is_exporting() or torch.jit.is_tracing()):  # type: ignore[attr-defined]
        return torch.searchsorted(scores, values.contiguous())
    # ONNX has no such search. Each step here finds one more digit of the answer.
    size, stride = int(scores.shape[0]), 1
    while stride * _COMPARED <= size:
        stride *= _COMPARED
    scores = functional.pad(scores, (0, stride * _COMPARED - size), value=torch.inf)
    below, digits = torch.zeros_like(values, dtype=torch.long), torch.arange(1, _COMPARED)
    while stride:
        places = below[..., None] + (stride * digits.to(below.device) - 1)
        below = below + stride * (scores[places] < values[..., None]).sum(dim=-1)
        stride //= _COMPARED
    return below
