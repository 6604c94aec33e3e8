"""What RGPR adds to a base method: the paper's sum of kernels, or this project's novelty."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from rgpr._core.constants import Constants
from rgpr._passes.network.running import TapError
from rgpr._passes.record import Pass
from rgpr._passes.taps.plan import Plan, Tap
from rgpr._passes.taps.reading import TapReader
from rgpr._passes.taps.views import Activations
from rgpr.likelihoods import Likelihood
from rgpr.likelihoods.outputs import Outputs
from rgpr.likelihoods.scoring import Cached
from rgpr.statistics.statistic import Statistic, TapStatistic


class Scores(NamedTuple):
    """What the taps say of one batch."""

    residual: Tensor  # (n, 1)
    by_tap: Tensor  # (n, k); `Term.shown` has each tap's column
    novelty: Tensor | None = None  # (n,), if the term has a score of its own


class Tapped(NamedTuple):
    """One data set, passed through the network once."""

    outputs: Cached
    measures: Tensor  # (n, k), from `Term.measure`
    shares: Tensor  # of the residual, for each output of a regression; else one 1

    @classmethod
    def of(
        cls,
        family: Likelihood,
        parts: Iterable[tuple[Outputs, Tensor]],
        targets: Tensor | None,
        noise_std: Tensor | None,
    ) -> Tapped:
        """Join the outputs and the measures of successive batches, without wild examples."""
        outputs, each = zip(*parts, strict=True)
        cached, measures = Cached.of(family, outputs, targets, noise_std), torch.cat(each)
        if family.HAS_NOISE and not cached.variance.any():  # the outputs' spread must stand in
            spread = cached.means[0].var(dim=0, correction=0).clamp(min=1e-30)
            cached = replace(cached, variance=cached.variance + 0.01 * spread)
        if targets is not None and not (rows := cached.ordinary()).all():
            cached, measures = cached[rows], measures[rows]
        sizes = cached.variance.mean(dim=0) if family.HAS_NOISE else torch.ones(1).double()
        return cls(cached, measures, sizes / sizes.mean())


class Goal(NamedTuple):
    """The arguments of `RGPR.tune`."""

    objective: str
    trade_off: float
    nll_tolerance: float | None


class Training(NamedTuple):
    """A second look at the training data, for a term that needs one to choose σ²."""

    measures: Callable[[], Iterable[Tensor]]  # of each batch
    with_outputs: Callable[[], Iterable[tuple[Outputs, Tensor]]]  # the base's, which may cost more
    noise_std: Tensor | None


class Term(Statistic, ABC):
    """A residual variance, read off a forward pass that is made anyway.

    Attributes:
        parts: The statistics that it is made of.
        variances: Its values of σ².
        shown: For each tap, its column in the scores' `by_tap`.
    """

    KINDS: ClassVar[Sequence[type[TapStatistic]]]  # of its parts
    READS_TWICE: ClassVar[bool] = False  # whether it needs `Training` even if σ² is given
    NEEDS_CLASS: ClassVar[bool] = True  # whether they read each row's predicted class

    def __init__(self, plan: Plan, family: Likelihood) -> None:
        super().__init__()
        self.plan, self.family, self.reader = plan, family, TapReader(plan)
        self.parts: list[Any] = []
        self.variances: list[float] = []
        self.shown = {tap.name: column for column, tap in enumerate(plan.taps)}
        self.sizes: dict[str, int] = {}  # of each tap's summary, where that must stay the same

    @abstractmethod
    def observe(self, index: int, h: Activations) -> Tensor:
        """What a training pass keeps of the tap with this index."""

    @abstractmethod
    def keep(self, index: int, h: Activations) -> Tensor:
        """What any later pass keeps of it."""

    @abstractmethod
    def measure(self, seen: Pass) -> Tensor:
        """All that tuning needs of a pass, (n, k)."""

    @abstractmethod
    def forward(self, seen: Pass) -> Scores:
        """The residual variance of each row."""

    @abstractmethod
    def spelt_out(self, variance: float | list[float]) -> list[float]:
        """Its values of σ², given one number or all of them."""

    @abstractmethod
    def started(self, variances: list[float] | None, training: Training) -> Self:
        """A copy that is ready to predict, with this σ² or else an automatic one."""

    @abstractmethod
    def default_objective(self, objective: str | None, outliers: bool, tolerance: object) -> str:
        """What `tune` optimises unless it is told. Refuses what this term cannot do."""

    @abstractmethod
    def tuned(self, inliers: Tapped, outliers: Tapped | None, goal: Goal) -> Self:
        """A copy whose σ² is chosen on held-out rows."""

    @property
    def variance(self) -> float | list[float]:
        """σ², as the user sees it."""
        return list(self.variances)

    def update(self, seen: Pass) -> None:
        """Take in one batch."""
        for part in self.parts:
            part.update(seen)

    def finalize(self) -> None:
        """Finish every part."""
        for part in self.parts:
            part.finalize()

    def with_variances(self, variances: list[float], **tensors: Tensor) -> Self:
        """A copy with these values of σ², and perhaps new buffers such as "shares"."""
        twin = self.replaced(**tensors)
        twin.variances = variances
        return twin

    def shared_out(self, residual: Tensor) -> Tensor:
        """The residual in each output's own unit."""
        several = self.family.HAS_NOISE and "shares" in self
        return residual * self.like("shares", residual) if several else residual

    def summary(self, index: int, h: Activations) -> Tensor:
        """A copy of a tap's summary, whose size must be that of the first batch."""
        summary, tap = h.summary(), self.plan.taps[index]
        if tap.name not in self.sizes:
            self.sizes[tap.name] = summary.shape[-1]
        if summary.shape[-1] != self.sizes[tap.name]:
            raise wrong_size(tap, summary.shape[-1], self.sizes[tap.name])
        return summary if h.has_positions else summary.clone()

    def state(self) -> dict[str, Any]:
        """What a file stores: the settings, and the buffers of the term and of each part."""
        parts = [[type(part).__name__, part.tap.name, part] for part in self.parts]
        return {"variances": self.variances, "sizes": self.sizes, "own": self, "parts": parts}

    def restore(self, state: dict[str, Any]) -> None:
        """Take that back."""
        kinds, taps = {k.__name__: k for k in self.KINDS}, {t.name: t for t in self.plan.taps}
        parts: list[tuple[str, str, Constants]] = state["parts"]
        self.parts = [kinds[kind](taps[tap]).replaced(**own) for kind, tap, own in parts]
        self.variances, self.sizes = state["variances"], state["sizes"]
        self.store(**state["own"])


def wrong_size(tap: Tap, found: int, fitted: int) -> TapError:
    """The error for activations that are not of the fitted size."""
    return TapError(
        f"The tap {tap.name!r} has {found:,} values per row, but was fitted with {fitted:,}. Pass "
        "inputs of the fitted shape. To take other sizes, fit on several, or use taps='whitened'."
    )
