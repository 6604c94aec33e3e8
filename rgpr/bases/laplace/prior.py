"""What the Laplace approximations share, which is mostly the choice of the prior."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor, nn

from rgpr.bases.method import BuiltIn
from rgpr.bases.notes import TrainingNotes
from rgpr.checks import choice, positive
from rgpr.formula import Posterior
from rgpr.intake.data.batches import Data, repeatable
from rgpr.intake.data.inputs import Example
from rgpr.intake.screening import Candidates, without_lonely
from rgpr.likelihoods import Numbers
from rgpr.likelihoods.held_out import HeldOut
from rgpr.precision import EXACT, double
from rgpr.predictor import Predictor
from rgpr.sums.errors import ErrorSums

_PRIORS = [10 ** (step / 2) for step in range(16, -9, -1)]  # from 1e8 down to 1e-4
Examples: TypeAlias = Callable[[], Iterable[Example]]  # It gives the same batches at each call.
UnderPriors: TypeAlias = Callable[[Predictor, list[float]], Iterator[HeldOut]]


class OverWeights(Posterior):
    """N(trained weights, (H + τI)⁻¹), with H the Gauss-Newton matrix summed over the data.

    H is kept by its eigenvalues and without τ, so the prior can change at no cost.
    """

    prior: float  # τ
    noise: Tensor | None  # A regression's H was computed with this.

    @abstractmethod
    def for_noise(self, noise: Tensor) -> Self:
        """With a regression's H as it would be with this noise."""

    def usual_prior(self, units: Tensor) -> float:
        """The size of a prior that suits targets of these units."""
        return 1.0


class Laplace(BuiltIn):
    """A Laplace approximation.

    A τ that you give the constructor is on the weights as they are. Otherwise weights are measured
    in the units of the targets, and of a table's columns, so that those units do not matter.
    """

    def __init__(
        self, network: nn.Module, likelihood: str | None, prior_precision: float | str | None
    ) -> None:
        super().__init__(network, likelihood)
        self._wanted = prior_precision
        if isinstance(prior_precision, str):
            choice("prior_precision", prior_precision, ("evidence",))
        elif prior_precision is not None:
            self.prior_precision = prior_precision

    @property
    def prior_precision(self) -> float | None:
        """τ: as given, or as `fit` or `tune` chose it. It can be assigned, after `fit` too."""
        return getattr(self._posterior, "prior", self._given_prior)

    @prior_precision.setter
    def prior_precision(self, value: float) -> None:
        self._wanted = positive("prior_precision", value)
        if self.predictor.fitted:
            self._change(posterior=replace(self._posterior, prior=self._wanted))

    @property
    def _given_prior(self) -> float | None:
        return self._wanted if isinstance(self._wanted, float) else None

    def examples(self, data: Data) -> Iterator[Example]:
        """Checked batches. During `fit` they lack the rows that the curvature would give away."""
        examples = super().examples(data)
        if self._notes is None:
            return examples
        kept = without_lonely(Candidates.of_tables(x, y) for x, y in examples)
        return ((batch.x, batch.y) for batch in kept)  # type: ignore[misc]

    @abstractmethod
    def _under_priors(self, examples: Examples) -> UnderPriors:
        """A function that gives the outputs on the examples under each of some priors."""

    def _arguments(self) -> dict[str, Any]:
        return super()._arguments() | {"prior_precision": self._wanted}

    def _conclude(self, notes: TrainingNotes) -> None:
        """Tighten the marginal likelihood's prior, which can be far too wide.

        A network that is sure of all its training rows has almost no curvature, so its posterior
        is the prior. That can drown logits which are right. The probabilities would not show it,
        since on a training row they stay at 1 while its logits halve.
        """
        super()._conclude(notes)
        if self._wanted is not None:
            return
        predictor = replace(self.predictor, posterior=self._posterior)
        plain = EXACT(torch.cat([self.forward(x) for x, _ in notes.first]))
        priors = [self._posterior.prior * 10 ** (step / 2) for step in range(41)]
        tried = self._under_priors(lambda: notes.first)(predictor, priors)
        for prior, found in zip(priors, tried, strict=True):
            self._change(posterior=replace(self._posterior, prior=prior))
            if predictor.likelihood.harm(found.means - plain, found.variance) <= 1:
                break

    def _tuned(self, validation: Data) -> Predictor:
        predictor = replace(self.ready("tune()"), posterior=self._posterior)
        validation, errors = repeatable(validation), None

        def examples() -> Iterator[Example]:
            return predictor.reader.examples(validation, "Tuning")

        if self.likelihood == Numbers.NAME:
            errors = self._errors(predictor.held_out(examples()))
        return with_likeliest_prior(predictor, errors, self._under_priors(examples))

    def _errors(self, examples: Iterable[Example]) -> ErrorSums:
        errors = ErrorSums()
        for x, y in examples:
            errors.add(self.predictor.reader.finite(self.forward(x)), y)
        return errors


def with_likeliest_prior(
    predictor: Predictor, errors: ErrorSums | None, under_priors: UnderPriors
) -> Predictor:
    """With the prior, and a regression's noise, under which held-out rows are likeliest.

    Args:
        predictor: A Laplace approximation.
        errors: Of a regression on those rows.
        under_priors: Gives the outputs on them.
    """
    posterior: Any = predictor.posterior
    unit = 1.0
    if errors is not None:
        noise, units = errors.sizes()
        posterior, unit = posterior.for_noise(noise), posterior.usual_prior(units)
    priors = sorted({posterior.prior, *(unit * prior for prior in _PRIORS)}, reverse=True)
    tried = under_priors(predictor.changed(posterior=posterior), priors)
    least, ordinary = math.inf, None
    for prior, found in zip(priors, tried, strict=True):
        if ordinary is None:  # Under the tightest prior, the outputs are the network's own.
            found.check_labels()
            ordinary = found.ordinary()
        found = found[ordinary].with_likeliest_noise()
        loss = found.nll()
        if least < math.inf and not loss < least + 1:
            break  # Wider priors only get worse, and may be costly to try.
        if predictor.reader.finite(loss) < least:
            least = loss.item()
            best = replace(posterior, prior=prior), found.likelihood
    return predictor.changed(posterior=best[0], likelihood=best[1], tuned=True)


def evidence_prior(eigenvalues: list[Tensor], weights: list[Tensor], unit: float = 1.0) -> float:
    """The τ that maximises the Laplace marginal likelihood, between 1e-8 and 1e12 times `unit`.

    Its derivative vanishes where τ‖θ‖² = Σ λ/(λ + τ). The left side grows with τ and the right
    side falls, so bisection finds the only such point.

    Args:
        eigenvalues: λ, the eigenvalues of H, in any number of pieces.
        weights: θ, likewise.
        unit: The size of a usual prior.
    """
    norm = sum(double(piece).square().sum().item() for piece in weights)
    low, high = 1e-8 * unit, 1e12 * unit
    while high / low > 1 + 1e-6:
        middle = math.sqrt(low * high)
        determined = sum((piece / (piece + middle)).sum().item() for piece in eigenvalues)
        if middle * norm < determined:
            low = middle
        else:
            high = middle
    return high
