"""Ranks among held-out scores: split conformal prediction.

If a new input and the m held-out ones come from one distribution, its score is equally likely to
take any of the m + 1 ranks. Every level follows from that alone. A tie counts in the new input's
favour, so ties can only make a decision more cautious.

An input may have several scores: one for each position, or for each of its true labels. They are
not independent, so together they get the weight of one. A level then bounds the expected share of
an input's scores that are missed. That is conformal risk control (Angelopoulos et al., 2024).
"""

import math
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from rgpr.records import Record

ROUNDING = 1e-5  # Scores this close are tied, since one row gets them in different batches.
_COMPARED = 16  # So many scores are compared at each step of an exported search.


def tails(inputs: Tensor) -> Tensor:
    """The weight of sorted scores from each place onwards, given the input that each comes from."""
    weights = 1 / inputs.bincount()[inputs].double()
    return functional.pad(weights.flip(0).cumsum(0).flip(0), (0, 1))


def threshold(scores: Tensor, inputs: Tensor, count: int, level: float, spare: int = 1) -> Tensor:
    """What a new input's scores stay within at least this often, given those of `count` inputs.

    It leaves room for `spare` more inputs to be missed: the new one itself.
    """
    missed = (count + 1) * (1 - level) - spare + 1e-9  # This weight may lie above it.
    found = scores[int((tails(inputs)[1:] > max(missed, 0)).sum())]
    return found + ROUNDING * found.abs().minimum((1 + found).abs())


def by_score(scores: Tensor, labels: Tensor) -> Tensor:
    """An order in which tied scores go by their labels, so that it tells nothing of the rows'."""
    order = labels.long().argsort(stable=True)
    return order[scores[order].argsort(stable=True)]


def rows_for_a_class(classes: int, level: float) -> float:
    """The rows that a class needs for a threshold of its own.

    A threshold from few rows is sometimes far too lenient. Each such class then joins many sets,
    so the more classes there are, the more rows each one needs.
    """
    return math.sqrt(classes) / (1 - level) - 1e-6


def inputs_by_class(classes: Tensor, inputs: Tensor, size: int) -> Tensor:
    """How many inputs have each of `size` classes."""
    pairs: Tensor = (inputs * size + classes).unique()
    return (pairs % size).bincount(minlength=size)


def too_few(what: str, needed: int, rows: int, remedy: str) -> ValueError:
    """The error for a decision that needs more held-out rows."""
    return ValueError(
        f"{what} needs at least {needed:,} held-out rows, and the model was calibrated on "
        f"{rows:,}. {remedy}, or calibrate on more rows; rgpr.fit takes half of its validation "
        "rows for that."
    )


class Table(Record):
    """Sorted scores, and the p-value of a new one below, between and above them."""

    scores: Tensor
    p_values: Tensor

    @classmethod
    def of(cls, scores: Tensor, inputs: Tensor) -> Self:
        scores, order = scores.sort()
        p_values = (1 + tails(inputs[order])) / (1 + len(inputs.unique()))
        return cls(scores + ROUNDING * scores.abs(), p_values)

    def __call__(self, values: Tensor) -> Tensor:
        if torch.compiler.is_exporting() or torch.jit.is_tracing():  # type: ignore[attr-defined]
            return self.p_values[self._search(values)]
        return self.p_values[torch.searchsorted(self.scores, values.contiguous())]

    def _search(self, values: Tensor) -> Tensor:
        """ONNX has no `searchsorted`. Each step here finds one more digit of its answer."""
        size, stride = int(self.scores.shape[0]), 1
        while stride * _COMPARED <= size:
            stride *= _COMPARED
        scores = functional.pad(self.scores, (0, stride * _COMPARED - size), value=torch.inf)
        below = torch.zeros_like(values, dtype=torch.long)
        digits = torch.arange(1, _COMPARED, device=values.device)
        while stride:
            places = below[..., None] + (stride * digits - 1)
            below = below + stride * (scores[places] < values[..., None]).sum(dim=-1)
            stride //= _COMPARED
        return below
