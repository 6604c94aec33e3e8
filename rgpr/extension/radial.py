"""Radial taps: the cubic spline kernel on each tap's distance, starting at the edge of the data."""

import math
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from rgpr.extension import certificate, variance
from rgpr.extension.damage import Originals
from rgpr.extension.detectors import Detectors
from rgpr.extension.noise_scale import NoiseScale
from rgpr.extension.scales import Combination, Scales
from rgpr.extension.views import Views
from rgpr.formula import Names, Scores
from rgpr.intake.data.batches import Data
from rgpr.intake.passes import Pass
from rgpr.intake.taps.activations import Activations
from rgpr.intake.taps.plan import Tap
from rgpr.likelihoods import Columns, Likelihood
from rgpr.predictor import Predictor
from rgpr.residual.tunable import Goal, Measured, Training, Tunable, Variance
from rgpr.sums.rare import distinct

_MOST_CELLS = 2**21  # Of a larger table, a sample of the training rows sets the first scale.


class Radial(Tunable):
    """The detectors measure each row. From their combination follow its variance and its views."""

    sizes: dict[str, int]  # Of each tap's summary.
    detectors: Detectors
    views: Views
    combination: Combination | None = None  # It is there once the taps are tuned.
    near_variance: float = 1.0  # σ²
    noise_scale: NoiseScale | None = None

    def keep(self, tap: Tap, h: Activations) -> Tensor:
        summary = h.summary()
        tap.require_size(summary.shape[-1], self.sizes[tap.name])
        return summary

    def measure(self, seen: Pass) -> Tensor:
        return torch.cat([self.detectors(seen), *self.views.tables(seen)], dim=1)

    def scores(self, seen: Pass) -> Scores:
        assert self.combination is not None
        terms, by_tap, overall = self.combination(self.detectors(seen), self.near_variance)
        residual, cells = terms.sum(dim=1, keepdim=True), self.views.beyond(seen)
        found = Scores(residual, by_tap, self.views(overall, by_tap, cells), cells)
        if self.noise_scale is None:
            return found
        return found._replace(noise_scale=self.noise_scale(seen.taps[self.detectors.last]))

    def explained(self, seen: Pass, scores: Scores) -> Columns:
        return self.views.explained(seen, scores)

    def names(self) -> Names:
        return self.views.names(list(self.sizes))

    @property
    def variance(self) -> float:
        return self.near_variance

    def with_variance(self, variance: Variance) -> Self:
        values = variance if isinstance(variance, list) else [variance]
        if len(values) != 1:
            raise ValueError("Radial taps share one σ²: give variance as one number.")
        return replace(self, near_variance=values[0])

    def started(
        self, base: Predictor, training: Training, rows: int, variance: Variance | None
    ) -> Self:
        """On a scale that tuning will correct, since training rows look too familiar."""
        columns = sum(map(len, self.views.columns.values()))
        stride = 1 + rows * columns // _MOST_CELLS
        sample = ((x[::stride], None) for x in training())
        measured = Measured.of(base.changed(residual=self), sample)
        found = self.tuned_to(measured, None, None)
        return found if variance is None else found.with_variance(variance)

    def objective(self, likelihood: Likelihood, asked: str | None, with_more: bool) -> str:
        if with_more or asked not in (None, "nll"):
            raise ValueError(
                "Radial taps choose their σ² within nll_tolerance, and use no outliers and no "
                "objective: call tune(validation)."
            )
        return "nll"

    def tuned(self, base: Predictor, validation: Data, outliers: Data, goal: Goal) -> Self:
        predictor, originals = base.changed(residual=self), Originals(base, self.plan, goal.seed)
        examples = originals.observing(base.reader.examples(validation, "Tuning"))
        rows = Measured.of(predictor, examples, goal.seed)
        rows.outputs.check_labels()
        return self.tuned_to(rows, originals.measured(predictor), goal.nll_tolerance)

    def tuned_to(self, rows: Measured, copies: Measured | None, tolerance: float | None) -> Self:
        """Take the scales from these rows, and then σ². Without a tolerance it is slight."""
        taps, width = list(self.sizes), self.detectors.width()
        once = distinct(rows.measures[:, :width])  # Or a much repeated row would be the median.
        measures, table = rows.measures[once].tensor_split([width], dim=1)
        scales, wanted = Scales.of(self.detectors, measures, rows.outputs[once]), math.inf
        if copies is not None:
            every = Combination.of(self.detectors, taps, scales.with_every_tap())
            terms, of_copies = (every.parts(each.measures[:, :width])[0] for each in (rows, copies))
            variances = variance.rehearsed(rows.outputs, terms, copies.outputs, of_copies)
            wanted = variances.max().item()
            scales = scales.with_every_tap(variances / wanted)
        combination = Combination.of(self.detectors, taps, scales)
        near, far = combination.parts(rows.measures[:, :width])
        kernel, fenced = (rows.shared_out(each.sum(dim=1, keepdim=True)) for each in (near, far))
        # Without a rehearsal σ² goes right up to its limit, so that limit is more cautious.
        expected = 0.5 if copies is None else 1.0
        allowed = variance.allowed(rows.outputs, fenced, kernel, tolerance, expected)
        _, by_tap, overall = combination(measures, 0.0)
        handicaps = self.views.handicaps(self.plan.taps, self.detectors.distances)
        return replace(
            self,
            shares=rows.shares,
            views=self.views.tuned(overall, by_tap, table, handicaps),
            combination=combination,
            near_variance=min(wanted, allowed),
        )

    def distance(self, predictor: Predictor, data: Data) -> Tensor:
        return certificate.distances(predictor, self.plan, self.detectors, data)

    def radius(self, predictor: Predictor, confidence: float, base: str) -> float:
        assert self.combination is not None
        fence = self.combination.fence_variance
        return certificate.of(predictor, self.plan, self.detectors, fence, base).radius(confidence)
