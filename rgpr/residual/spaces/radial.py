"""This project's extension: the cubic spline kernel on one distance, starting at the data's edge.

    v = σ²·max(s·asinh(u/s), 0)³/3 + σ_f²·Σ max(d − 2, 0)³/3

Each tap says how strange the *direction* of its activations is for the predicted class, and u is a
weighted sum of those distances. `radial_tuning` chooses the weights and s. A direction forgets the
size of the activations, so each d, of an input or of the features, is a `fence`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rgpr import kernels
from rgpr._core.constants import Constants
from rgpr._core.likelihoods import class_logits
from rgpr._core.precision import double
from rgpr._data.moments import WIDE
from rgpr.residual.spaces import fence
from rgpr.residual.spaces.space import Scores, Space, Statistics, wrong_size
from rgpr.residual.spaces.whitened import Scatter
from rgpr.residual.taps import Tap
from rgpr.residual.views import Activations

_WIDEST = 4096  # numbers of a summary that are whitened; of more, every second or third is
_LEAST_EVIDENCE = -5.0  # or large logits would make a far input look familiar
_PER_FENCE = 20.0  # novelty, for each unit of distance beyond a fence


class Measures(NamedTuple):
    """What the taps show of some rows, before any of it is put on a common scale."""

    directions: Tensor  # (n, whitened taps): the distance to the predicted class
    fences: Tensor  # (n, fences)
    relative: Tensor  # (n, 1): the last tap's squared direction, less that to all the data
    reach: Tensor  # (n, 1): ‖its values − their mean‖


class _Learning(Statistics):
    def __init__(self, tap: Tap, *, last: bool) -> None:
        super().__init__(tap)
        self._last, self._size, self._least = last, 0, 0.0
        self._scatter: Scatter | None = None
        self._farthest: fence.Farthest | None = None

    def add(self, h: Activations) -> None:
        summary, is_input = double(h.summary()), self.tap.site is None
        if not self._size:
            self._size = summary.shape[1]
            self._as_it_is = is_input and self._size < WIDE and (self._last or not h.has_positions)
            if self._last or self._as_it_is or not is_input:
                self._scatter = Scatter()
            if self._last or is_input:
                self._farthest = fence.Farthest(summarised=h.has_positions, is_input=is_input)
        if summary.shape[1] != self._size:
            raise wrong_size(self.tap, summary.shape[1], self._size)
        if self._farthest is not None:
            self._farthest.add(summary)
        if self._as_it_is:  # a table's columns have units of their own, and so no joint length
            self.note_units(h)
        self._least = self._least or _least_length(summary)
        self._latest = summary.clone() if self._as_it_is else _direction(summary, self._least)

    def end_batch(self, predicted: Tensor, classes: int) -> None:
        if self._scatter is not None:
            self._scatter.add(self._latest, predicted, classes)

    def constants(self) -> Constants:
        found = {"size": torch.tensor(float(self._size))}
        found |= {} if self._farthest is None else self._farthest.constants()
        if self._scatter is not None:
            found |= self._scatter.within_classes(self.units())
            found["least_length"] = torch.tensor(0 if self._as_it_is else self._least).double()
        if self._scatter is not None and self._last:
            overall = self._scatter.overall(self.units())
            found |= {f"overall_{name}": value for name, value in overall.items()}
        return Constants(found)


def _least_length(summary: Tensor) -> float:
    """About a sixteenth of the usual length. Shorter rows fade out, or they would jump at zero."""
    usual = summary.norm(dim=1).mean().nan_to_num(0, 0).clamp(min=1e-20)
    return float((usual / 16).log2().round().exp2())


def _direction(summary: Tensor, least: float) -> Tensor:
    if summary.shape[1] > _WIDEST:
        summary = summary[:, :: -(-summary.shape[1] // _WIDEST)]
    return functional.normalize(summary, eps=least)


def last_tap(taps: Sequence[Tap]) -> int:
    """The features, or else the last hidden tap, or else the first input."""
    names, hidden = [tap.name for tap in taps], [i for i, tap in enumerate(taps) if tap.site]
    return names.index("features") if "features" in names else max(hidden, default=0)


class Radial(Space):
    """See the module.

    Args:
        taps: Where it reads.
        constants: What each tap has learnt.
        variances: σ², alone.
        scales: From `radial_tuning`; without them, it can only `measure`.
    """

    needs_class = True

    def __init__(
        self,
        taps: Sequence[Tap],
        constants: Sequence[Constants],
        variances: Sequence[float],
        scales: Constants | None = None,
    ) -> None:
        self._taps, self._last = taps, last_tap(taps)
        self._sizes = [int(each["size"]) for each in constants]
        self.whitened = [i for i, each in enumerate(constants) if "whitening" in each]
        self.last_direction = self.whitened.index(self._last)
        self.fenced = [i for i, each in enumerate(constants) if "fence_scale" in each]
        self._least = [float(each.get("least_length", 0)) for each in constants]  # 0: as it is
        self._fixed = [Constants(_folded(each)) for each in constants]
        self._scales, self._variance = scales or Constants(), variances[0]

    @classmethod
    def learners(cls, taps: Sequence[Tap]) -> list[Statistics]:
        """The last tap learns more than the others."""
        return [_Learning(tap, last=i == last_tap(taps)) for i, tap in enumerate(taps)]

    def read(self, index: int, h: Activations) -> Tensor:
        """The summary."""
        summary = h.summary()
        if summary.shape[1] != self._sizes[index]:
            raise wrong_size(self._taps[index], summary.shape[1], self._sizes[index])
        return summary if h.has_positions else summary.clone()

    def distance(self, index: int, h: Activations) -> Tensor:
        """At one fence, (n, 1)."""
        return fence.distance(self._fixed[index], self.read(index, h))

    def measure(self, parts: list[Tensor], predicted: Tensor | None) -> Measures:
        """All that is needed of the summaries."""
        directions = []
        for index in self.whitened:
            fixed, values = self._fixed[index], parts[index]
            values = _direction(values, self._least[index]) if self._least[index] else values
            centres = fixed.like("centres", values)
            centres = (
                centres
                if predicted is None
                else centres.index_select(0, predicted.to(values.device))
            )
            directions.append(_length(fixed.multiply(values, "whitening") - centres))
            if index == self._last:
                overall = fixed.multiply(values, "overall_whitening")
                overall = _length(overall - fixed.like("overall_centres", values))
                relative = directions[-1].square() - overall.square()
                reach = _length(parts[index] - fixed.like("mean", values))
        fences = [fence.distance(self._fixed[index], parts[index]) for index in self.fenced]
        return Measures(torch.cat(directions, dim=1), torch.cat(fences, dim=1), relative, reach)

    def terms(self, parts: list[Tensor], predicted: Tensor | None) -> Tensor:
        """The `Measures`, side by side."""
        return torch.cat(self.measure(parts, predicted), dim=1)

    def split(self, terms: Tensor) -> Measures:
        """The inverse of that joining."""
        return Measures(*terms.split([len(self.whitened), len(self.fenced), 1, 1], dim=1))

    def scores(
        self, parts: list[Tensor], predicted: Tensor | None, mean: Tensor, *, by_tap: bool
    ) -> Scores:
        """The residual and the novelty."""
        residual, each, novelty = self.scored(
            self.measure(parts, predicted), mean if predicted is not None else None
        )
        if each is None or not by_tap:
            return Scores(residual, None, novelty)
        shown = [*self.whitened, *self.fenced]  # a tap shows its direction if it has one
        return Scores(residual, each[:, [*map(shown.index, range(len(self._taps)))]], novelty)

    def scored(self, measures: Measures, logits: Tensor | None) -> Scores:
        """The same from the measures and a classifier's mean outputs, with every measure scaled."""
        scales = self._scales
        columns = torch.cat([measures.directions, measures.fences], dim=1)
        standard = torch.addcmul(
            scales.like("shift", columns), columns, scales.like("scale", columns)
        )
        each = standard[:, : len(self.whitened)]
        z = torch.addmm(scales.like("z_shift", each), each, scales.like("z_weights", each))
        beyond = (measures.fences - fence.EDGE).relu()
        u_over_s = torch.addmm(scales.like("u_shift", each), each, scales.like("u_weights", each))
        scaled = [
            u_over_s.relu().asinh() * (scales.like("s", z) * kernels.gain(self._variance, 1)),
            beyond * scales.like("fence_gain", z),
        ]
        residual = kernels.sum_of_cubes(torch.cat(scaled, dim=1))
        novelty = z
        if logits is not None:
            pieces = evidence(measures, logits.to(z))
            c = torch.addmm(scales.like("c_shift", z), pieces, scales.like("c_weights", z))
            novelty = c.clamp(min=_LEAST_EVIDENCE) + functional.softplus(z - 1, beta=2)
        novelty = novelty.add(beyond.sum(dim=1, keepdim=True), alpha=_PER_FENCE)[:, 0]
        return Scores(residual, standard, novelty)


def evidence(measures: Measures, outputs: Tensor) -> Tensor:
    """Four signs that no class fits, (n, 4).

    They are: a small largest logit (Hendrycks et al., 2022); the same beside the features' distance
    from their mean (as in fDBD, Liu and Qin, 2024); the relative Mahalanobis distance (Ren et al.,
    2021); and the log-odds against the predicted class.
    """
    logits = class_logits(outputs)
    largest, predicted = logits.max(dim=1, keepdim=True)
    lack = logits.mean(dim=1, keepdim=True) - largest
    others = logits.scatter(1, predicted, -1e30)  # ONNX Runtime's logsumexp is wrong after a −inf
    odds = others.logsumexp(dim=1, keepdim=True) - largest
    return torch.cat([lack, lack / measures.reach.clamp(min=1e-30), measures.relative, odds], dim=1)


def _length(rows: Tensor) -> Tensor:
    length: Tensor = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    return length


def _folded(learnt: Constants) -> dict[str, Tensor]:
    """With each centre already whitened."""
    found = {name: value for name, value in learnt.items() if value.ndim}
    for prefix in ("", "overall_"):
        if f"{prefix}centres" in found:
            found[f"{prefix}centres"] = learnt[f"{prefix}centres"] @ learnt[f"{prefix}whitening"]
    if "overall_centres" in found:
        found["mean"] = -learnt["fence_shift"] / learnt["fence_scale"]
    return found
