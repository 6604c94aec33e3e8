"""What the handle `RGPR` asks of a residual, and the held-out rows that it is tuned on."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple, Protocol, Self, TypeAlias

import torch
from torch import Tensor

from rgpr.formula import Residual
from rgpr.intake.data.batches import Data
from rgpr.intake.data.inputs import Inputs
from rgpr.intake.passes import Keeper, Pass
from rgpr.likelihoods import Likelihood
from rgpr.likelihoods.held_out import HeldOut
from rgpr.outputs import Outputs
from rgpr.precision import EXACT, surely_finite
from rgpr.predictor import Drawing, Predictor

Training: TypeAlias = Callable[[], Iterable[Inputs]]  # It reads the training data again.
Variance: TypeAlias = float | list[float]


class Goal(NamedTuple):
    """The arguments of `RGPR.tune`."""

    objective: str
    trade_off: float
    nll_tolerance: float | None
    seed: int


class Measured(NamedTuple):
    """One data set, passed through the network once."""

    outputs: HeldOut  # The base's.
    measures: Tensor  # From `Residual.measure`, (n, k).
    shares: Tensor | None  # See `Residual`.

    @classmethod
    def of(
        cls,
        predictor: Predictor,
        examples: Iterable[tuple[Inputs | Pass, Tensor | None]],
        seed: int = 0,
    ) -> Self:
        """Without the few examples that are wild."""
        parts, targets = [], []
        for source, y in examples:
            parts.append(measure(predictor, source, seed))
            targets += [] if y is None else [y]
        outputs, measures = zip(*parts, strict=True)
        found = HeldOut.of(predictor.likelihood, outputs, torch.cat(targets) if targets else None)
        found = replace(found, likelihood=found.likelihood.with_some_noise(found.means[0]))
        rows = found.ordinary()
        shares = found.likelihood.shares(found[rows].variance)
        return cls(found[rows], torch.cat(measures)[rows], shares)

    def shared_out(self, residual: Tensor) -> Tensor:
        """A residual, (n, 1), in each output's own unit."""
        return residual if self.shares is None else residual * self.shares


def measure(predictor: Predictor, source: Inputs | Pass, seed: int = 0) -> tuple[Outputs, Tensor]:
    """The base's outputs and the residual's measures, in float64 if float32 overflows."""
    usual = predictor.reader.place()
    for place in (usual, usual.widened()):
        formula, outputs, seen = predictor.read(source, place, Drawing(seed=seed))
        assert formula.residual is not None
        outputs, measures = outputs.converted(EXACT), EXACT(formula.residual.measure(seen))
        total = outputs.mean.sum() + outputs.variance.sum() + measures.sum()
        if surely_finite(total):
            break
    predictor.reader.finite(total)
    return outputs, measures


class Tunable(Residual):
    """A residual with a σ²."""

    @property
    @abstractmethod
    def variance(self) -> Variance:
        """σ², as the user sees it."""

    @abstractmethod
    def with_variance(self, variance: Variance) -> Self:
        """With another σ²."""

    @abstractmethod
    def started(
        self, base: Predictor, training: Training, rows: int, variance: Variance | None
    ) -> Self:
        """Ready to predict: with this σ², or else with a small one. The data had so many rows."""

    @abstractmethod
    def objective(self, likelihood: Likelihood, asked: str | None, with_more: bool) -> str:
        """What `tune` optimises. `with_more` says that it has outliers or no tolerance."""

    @abstractmethod
    def tuned(self, base: Predictor, validation: Data, outliers: Data, goal: Goal) -> Self:
        """With the σ² that suits the validation data, and any outliers."""

    def distance(self, predictor: Predictor, data: Data) -> Tensor | None:
        """See `RGPR.distance`. Only radial taps have one."""
        return None

    def radius(self, predictor: Predictor, confidence: float, base: str) -> float | None:
        """See `RGPR.radius`. `base` names the base method."""
        return None


class Sums(Keeper, Protocol):
    """Running sums over the training passes, from which a residual follows."""

    def add(self, seen: Pass) -> None:
        """Take in a block of rows."""

    def finished(self) -> Tunable:
        """The residual, at σ² = 1."""
