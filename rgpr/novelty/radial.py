"""This project's extension: the cubic spline kernel on one distance, starting at the data's edge.

    v = σ²·max(s·asinh(u/s), 0)³/3 + σ_f²·Σ max(d − 2, 0)³/3

u is a weighted sum of the detectors' distances, and `tuning` chooses the weights and s. Those
distances forget the size of the activations, so each d, of an input or the features, is a `Fence`.
"""

from __future__ import annotations

import math
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional

from rgpr import kernels
from rgpr._core.constants import Constants
from rgpr._passes.record import Pass
from rgpr._passes.taps.plan import Plan
from rgpr._passes.taps.views import Activations
from rgpr.likelihoods import Likelihood
from rgpr.likelihoods.outputs import class_logits
from rgpr.novelty import tuning
from rgpr.novelty.detector import DISTANCE, EVIDENCE, FENCE, Detector, Place
from rgpr.novelty.direction import Direction, RelativeDirection
from rgpr.novelty.fence import EDGE, Fence
from rgpr.novelty.neighbourhood import Neighbourhood
from rgpr.novelty.odds import Odds
from rgpr.novelty.weak_logit import WeakLogit
from rgpr.statistics.term import Goal, Scores, Tapped, Term, Training

_LEAST_EVIDENCE = -5.0  # or large logits would make a far input look familiar
_LACKING = 0.25  # the share of a head's classes that the data may lack
_PER_FENCE = 20.0  # novelty, for each unit of distance beyond a fence


class Radial(Term):
    """Its parts are detectors, and its own buffers put their measures on one scale.

    Attributes:
        last: The name of the features, or else of the last hidden tap, or else of the first input.
        sources: For each role, the detector behind each of its measures.
    """

    KINDS: ClassVar[tuple[type[Detector], ...]] = (
        Direction,
        RelativeDirection,
        Neighbourhood,
        Fence,
        WeakLogit,
        Odds,
    )
    READS_TWICE = True
    _folded: Constants

    def __init__(self, plan: Plan, family: Likelihood) -> None:
        super().__init__(plan, family)
        names, hidden = [tap.name for tap in plan.taps], [t.name for t in plan.taps if t.site]
        self.last = "features" if "features" in names else (hidden or names[:1])[-1]
        self._places: dict[str, Place] = {}
        self._predicted: Tensor | None = None  # while learning: in how many batches each class was

    def forward(self, seen: Pass) -> Scores:
        """The residual and the novelty."""
        return self.scored(self.measure(seen))

    def measure(self, seen: Pass) -> Tensor:
        """The distances, the fences and the evidence, side by side."""
        found: dict[str, list[Tensor]] = {role: [] for role in self.sources}
        for detector in self.parts:
            for role, column in zip(detector.ROLES, detector.forward(seen), strict=True):
                found[role].append(column)
        return torch.cat([column for columns in found.values() for column in columns], dim=1)

    def scored(self, measures: Tensor) -> Scores:
        """The formulas, which docs/decisions.md explains."""
        fixed = self._folded
        columns = torch.addmm(fixed.like("shift", measures), measures, fixed.like("map", measures))
        columns = columns.maximum(fixed.like("floors", measures))
        standard, u, beyond, c, z = columns.split_with_sizes(self._widths, dim=1)
        cubes = (torch.cat([u.asinh(), beyond], dim=1) * fixed.like("gains", measures)).pow(3)
        near = c + functional.softplus(z, beta=2)
        novelty = torch.addmm(near, beyond, fixed.like("per_fence", measures))
        return Scores(cubes.sum(dim=1, keepdim=True), standard, novelty.squeeze(1))

    def by_role(self, measures: Tensor) -> list[Tensor]:
        """The distances, the fences and the evidence."""
        return measures.split([len(each) for each in self.sources.values()], dim=1)  # type: ignore[no-any-return]

    def observe(self, index: int, h: Activations) -> Tensor:
        """The tap's summary. The first batch also shows what kind of place it is."""
        summary, tap = self.summary(index, h), self.plan.taps[index]
        kind = h.has_positions, tap.name == self.last, self.family.HAS_CLASSES
        self._places.setdefault(tap.name, Place(tap, summary.shape[-1], *kind))
        return summary

    def keep(self, index: int, h: Activations) -> Tensor:
        """The tap's summary."""
        return self.summary(index, h)

    def update(self, seen: Pass) -> None:
        """Take in one batch."""
        if not self.parts:
            wanted = (kind.at(self._places[name]) for name in seen.taps for kind in self.KINDS)
            self.parts = [each for each in wanted if each is not None]
        if seen.predicted is not None:
            predicted = seen.predicted.to(seen.outputs.device)
            counts = torch.zeros_like(class_logits(seen.outputs)[0]).index_fill(0, predicted, 1)
            self._predicted = counts if self._predicted is None else self._predicted + counts
        super().update(seen)

    def finalize(self) -> None:
        """Keep the detectors that suit the data.

        Class means and class evidence mislead if the data have only some of a head's classes, since
        the head is just as sure of the others. A regression's features have no clusters to find.
        """
        seen, self._predicted = self._predicted, None
        lacking = (
            not self.family.HAS_NOISE if seen is None else (seen == 0).float().mean() > _LACKING
        )
        without = bool(lacking) and any(part.WITHOUT_CLASSES for part in self.parts)
        self.parts = [
            p for p in self.parts if p.tap.name != self.last or p.WITHOUT_CLASSES in (None, without)
        ]
        self._arrange()
        super().finalize()

    def restore(self, state: dict[str, Any]) -> None:
        """Take back what a file stores."""
        super().restore(state)
        self._arrange()
        self._fold()

    def with_variances(self, variances: list[float], **tensors: Tensor) -> Self:
        """A copy with this σ², and perhaps new buffers."""
        twin = super().with_variances(variances, **tensors)
        twin._fold()
        return twin

    @property
    def variance(self) -> float:
        """There is only one."""
        return self.variances[0]

    def spelt_out(self, variance: float | list[float]) -> list[float]:
        """There is only one."""
        if isinstance(variance, list) and len(variance) != 1:
            raise ValueError("Radial taps share one σ²: give variance as one number.")
        return variance if isinstance(variance, list) else [variance]

    def started(self, variances: list[float] | None, training: Training) -> Self:
        """On a scale that tuning will correct, since training rows look too familiar."""
        rows = Tapped.of(self.family, training.with_outputs(), None, training.noise_std)
        found = self.tuned(rows, None, Goal("nll", 0.0, None))
        return found if variances is None else found.with_variances(variances)

    def default_objective(self, objective: str | None, outliers: bool, tolerance: object) -> str:
        """It needs inliers alone."""
        if outliers or objective not in (None, "nll") or tolerance is None:
            raise ValueError(
                "Radial taps take the largest σ² within nll_tolerance, and use no outliers and no "
                "objective: call tune(validation)."
            )
        return "nll"

    def tuned(self, inliers: Tapped, outliers: Tapped | None, goal: Goal) -> Self:
        """Take the scales from these rows, and then σ²."""
        last = [each.tap.name for each in self.sources[DISTANCE]].index(self.last)
        alone = bool(self.sources[DISTANCE][last].WITHOUT_CLASSES)
        scales = tuning.scales(inliers, self.by_role, self.sources[EVIDENCE], last, alone=alone)
        zero, one = (self.with_variances([v], shares=inliers.shares, **scales) for v in (0.0, 1.0))
        fenced, whole = (term.scored(inliers.measures).residual for term in (zero, one))
        return one.with_variances([tuning.variance(inliers, fenced, whole, goal.nll_tolerance)])

    def _fold(self) -> None:
        """Join all scalings and sums into one affine map, since on few rows each operation counts.

        It gives every distance and fence on the common scale, u/s, each d − 2, c, and z − 1.
        """
        if "scale" not in self:  # it is not tuned yet
            return
        sizes = [*map(len, self.sources.values()), 1]
        # Each of these matrices has a row of weights for every measure, and a last row of shifts.
        distances, fences, evidence, one = torch.eye(sum(sizes)).double().split(sizes, dim=1)
        standard = torch.cat([distances, fences], dim=1) * self["scale"] + one * self["shift"]

        def summed(name: str, columns: Tensor) -> Tensor:
            return torch.addmm(one * self[f"{name}_shift"], columns, self[f"{name}_weights"])

        u, z = (summed(name, standard[:, : sizes[0]]) for name in "uz")
        if evidence.shape[1]:
            c, z, least = summed("c", evidence), z - one, _LEAST_EVIDENCE
        else:  # the novelty is z itself, so that takes the place of c, and the softplus gives 0
            c, z, least = z, -1e4 * one, -math.inf
        parts, floors = (
            [standard, u, fences - EDGE * one, c, z],
            [-math.inf, 0, 0, least, -math.inf],
        )
        whole, self._widths = torch.cat(parts, dim=1), [part.shape[1] for part in parts]
        near = self["s"] * kernels.gain(self.variances[0], 1)
        folded = {
            "map": whole[:-1],
            "shift": whole[-1],
            "floors": whole.new_tensor(floors).repeat_interleave(torch.tensor(self._widths)),
            "gains": torch.cat([near, self["fence_gain"].expand(fences.shape[1])]),
            "per_fence": whole.new_full((fences.shape[1], 1), _PER_FENCE),
        }
        vars(self)["_folded"] = Constants(folded)  # not as a submodule, which copies would share

    def _arrange(self) -> None:
        self.sources: dict[str, list[Detector]] = {
            wanted: [each for each in self.parts for role in each.ROLES if role == wanted]
            for wanted in (DISTANCE, FENCE, EVIDENCE)
        }
        # A tap with both a distance and a fence reports the distance.
        names = [each.tap.name for each in self.sources[DISTANCE] + self.sources[FENCE]]
        self.shown = {tap.name: names.index(tap.name) for tap in self.plan.taps}
