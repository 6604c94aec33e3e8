"""What the Laplace approximations share: the likelihood's curvature and the choice of prior."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from torch import Tensor, nn

from rgpr._core.arguments import choice, positive
from rgpr._core.precision import double
from rgpr._passes.data import batches
from rgpr._passes.data.nested import Inputs
from rgpr._passes.network.tracing import Trace
from rgpr._passes.screening import Batch, without_lonely
from rgpr.likelihoods import noise
from rgpr.likelihoods.outputs import Gaussian
from rgpr.likelihoods.scoring import Cached
from rgpr.posteriors.base import BaseMethod
from rgpr.posteriors.table_units import TableUnits
from rgpr.posteriors.witnesses import Witnesses

_PRIORS = [10 ** (step / 2) for step in range(16, -9, -1)]  # 1e8 down to 1e-4
_LOGIT_VARIANCE = 0.25  # at most, under the default prior. It shrinks a logit by 5 %.
Examples = Callable[[], Iterable[tuple[Inputs, Tensor]]]  # gives the same batches at each call


class Laplace(BaseMethod):
    """N(trained weights, (H + τI)⁻¹), with H the Gauss-Newton matrix summed over the data.

    A τ that you give the constructor is on the weights as they are. Otherwise weights are measured
    in the units of the targets, and of a table's columns, so that those units do not matter.

    Attributes:
        prior_precision: τ. It can be set after `fit`, since H is stored without it.
    """

    thread_safe = True
    _STATE = (*BaseMethod._STATE, "_given_prior", "_prior", "_curvature_noise", "_evidence")
    _curvature_noise: Tensor | None = None  # the noise that H was computed with
    _evidence = False  # whether the marginal likelihood's prior is taken as it is

    def __init__(
        self, network: nn.Module, likelihood: str | None, prior_precision: float | str | None
    ) -> None:
        super().__init__(network, likelihood)
        self._given_prior = self._prior = None
        if isinstance(prior_precision, str):
            choice("prior_precision", prior_precision, ("evidence",))
            self._evidence = True
        elif prior_precision is not None:
            self.prior_precision = prior_precision

    @property
    def prior_precision(self) -> float | None:
        """τ: as given, or as `fit` or `tune` chose it."""
        return self._prior

    @prior_precision.setter
    def prior_precision(self, value: float) -> None:
        self._given_prior = self._prior = positive("prior_precision", value)

    def examples(self, data: batches.Data) -> Iterator[tuple[Inputs, Tensor]]:
        """Checked batches. During `fit` they lack the rows that the curvature would give away."""
        examples = super().examples(data)
        if self._witnesses is None:
            return examples
        kept = without_lonely(Batch.of_tables(x, y) for x, y in examples)
        return ((batch.x, batch.y) for batch in kept)

    _prior: float | None
    _given_prior: float | None

    def _settings(self) -> object:
        """The prior can be assigned."""
        return super()._settings(), self._prior

    @abstractmethod
    def _scale_curvature(self, shares: Tensor) -> None:
        """Multiply each output's part of a regression's H by its number in `shares`."""

    @abstractmethod
    def _evidence_prior(self, units: Tensor | None) -> float: ...

    def _prior_unit(self, units: Tensor | None) -> float:
        """The size of a prior that suits targets of these units."""
        return 1.0

    @abstractmethod
    def _validation_outputs(self, examples: Examples, priors: list[float]) -> Iterator[Cached]:
        """The outputs on the examples under each prior in turn."""

    def _conclude(self, witnesses: Witnesses) -> None:
        """Tighten the marginal likelihood's prior, which can be far too wide.

        A network that is sure of all its training rows has almost no curvature, so its posterior
        is the prior. That can drown logits which are right.
        """
        super()._conclude(witnesses)
        if self._given_prior or self._evidence:
            return
        assert self._prior is not None
        outputs = [Gaussian(self.forward(x)) for x, _ in witnesses.first]
        plain = Cached.of(self._family, outputs, None, self._noise_std)
        priors = [self._prior * 10 ** (step / 2) for step in range(41)]
        tried = self._validation_outputs(lambda: witnesses.first, priors)
        harmless = (
            prior
            for prior, cached in zip(priors, tried, strict=True)
            if _is_harmless(cached, plain)
        )
        self._prior = next(harmless, priors[-1])

    def _tune(self, validation: batches.Data) -> None:
        self._require_ready("tune()")
        validation = batches.repeatable(validation)
        residuals = self._residuals(self._held_out(validation)) if self._family.HAS_NOISE else None
        tried = partial(self._validation_outputs, lambda: self.examples(validation))
        self._choose_prior(residuals, tried)

    def _choose_prior(
        self, residuals: noise.Residuals | None, outputs: Callable[[list[float]], Iterator[Cached]]
    ) -> None:
        """Take the prior, and a regression's noise, under which held-out rows are likeliest.

        Args:
            residuals: Of a regression on those rows.
            outputs: Gives the outputs on them under each of some priors.
        """
        units = None
        if residuals is not None and self._curvature_noise is not None:
            self._scale_curvature((self._curvature_noise / residuals.size).square())
            self._noise_std = self._curvature_noise = residuals.size
            units = residuals.units
        unit = self._prior_unit(units)
        priors = sorted({*(unit * prior for prior in _PRIORS), self._prior or unit}, reverse=True)
        found: list[tuple[float, float, Tensor | None]] = []  # the NLL, the prior, the noise
        rows = None
        for prior, cached in zip(priors, outputs(priors), strict=True):
            if rows is None:  # under the tightest prior, the outputs are the network's own
                cached.check_labels()
                rows = cached.ordinary()
            scored, spread = cached[rows].with_likeliest_noise(self._curvature_noise)
            loss = scored.nll()
            if found and not loss < min(found)[0] + 1:
                break  # wider priors only get worse, and may be costly to try
            found.append((self._reader.finite(loss).item(), -prior, spread))
        _, negated, self._noise_std = min(found)
        self._prior, self._tuned = -negated, True

    def _residuals(self, examples: Iterable[tuple[Inputs, Tensor]]) -> noise.Residuals:
        finite = self._reader.finite
        return noise.Residuals.of((finite(self.forward(x)), y) for x, y in examples)

    def _inspect(self, traced: Trace) -> None:
        super()._inspect(traced)
        self._columns = TableUnits({} if self._given_prior else traced.tables())

    def _hessian(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """The NLL's Hessian in the outputs, as d and q in diag(d) − qqᵀ: both (n, outputs)."""
        return self._family.hessian(self._reader.finite(double(outputs)), self._curvature_noise)


def _is_harmless(posterior: Cached, plain: Cached) -> bool:
    """Whether the posterior's outputs stay within the noise of the network's, or near its logits.

    The probabilities would not show it: on a training row they stay at 1 while its logits halve.
    """
    shifts, regression = posterior.means - plain.means, plain.family.HAS_NOISE
    if plain.family.HAS_CLASSES and shifts.shape[2] > 1:  # softmax ignores a shift of all logits
        shifts = shifts - shifts.mean(dim=2, keepdim=True)
    added = posterior.variance - plain.variance + shifts.square().mean(dim=0)
    return bool((added / (plain.variance if regression else _LOGIT_VARIANCE)).mean() <= 1)


def evidence_prior(
    eigenvalues: Iterable[Tensor], weights: Iterable[Tensor], unit: float = 1.0
) -> float:
    """The τ that maximises the Laplace marginal likelihood, between 1e-8 and 1e12 times `unit`.

    Its derivative vanishes where τ‖θ‖² = Σ λ/(λ + τ). The left side grows with τ and the right
    side falls, so bisection finds the only such point.

    Args:
        eigenvalues: λ, the eigenvalues of H, in any number of pieces.
        weights: θ, likewise.
        unit: The size of a usual prior.
    """
    pieces = [piece.flatten() for piece in eigenvalues]
    norm = sum(double(weight).square().sum().item() for weight in weights)
    low, high = 1e-8 * unit, 1e12 * unit
    while high / low > 1 + 1e-6:
        middle = math.sqrt(low * high)
        determined = sum((piece / (piece + middle)).sum().item() for piece in pieces)
        low, high = (middle, high) if middle * norm < determined else (low, middle)
    return high
