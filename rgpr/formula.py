"""From one batch to the numbers of its prediction. `predict` and `module()` both run just this."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from rgpr.intake.network.hooks import Site
from rgpr.intake.passes import Batch, Keeper, Pass
from rgpr.intake.taps.activations import Activations
from rgpr.intake.taps.plan import Plan, Tap
from rgpr.likelihoods import Columns, Likelihood
from rgpr.outputs import Draws, Gaussian, Outputs
from rgpr.precision import Place
from rgpr.records import Record


class Posterior(Record, ABC):
    """What a base method has learnt. It gives a distribution over a batch's outputs."""

    single_pass = False  # `outputs` runs the first network once on each row, so taps can read it.
    linear = False  # The mean is the network's outputs, plus `bias`, over `temperature`.
    light = False  # A row takes about as much memory as it does in the network alone.
    holds_rows = False  # Training rows are stored, as they were in the GPs of early releases.

    def networks(self, given: list[nn.Module]) -> list[nn.Module]:
        """The networks that it runs, made from our copies of the user's. RGPR taps the first."""
        return given

    def features_at(self) -> Site | None:
        """Where it reads the first network, if it does."""
        return None

    def settings(self, batch: Batch) -> list[float]:
        """Plain settings of the network that it depends on, and that `load` must find again."""
        return []

    @abstractmethod
    def outputs(self, batch: Batch) -> Outputs:
        """The distribution."""

    def read(self, batch: Batch, keeper: Keeper | None) -> tuple[Outputs, Pass]:
        """The distribution, and the taps. The pass has its mean as the outputs."""
        if keeper is not None and not self.single_pass:
            outputs = self.outputs(batch)
            _, seen = self.central().read(batch, keeper)
            return outputs, replace(seen, outputs=batch.place(outputs.mean))
        outputs, taps = batch.during(lambda: self.outputs(batch), keeper)
        mean = batch.place(outputs.mean) if taps else outputs.mean
        predicted = batch.reader.likelihood.predicted(mean) if taps else None
        return outputs, Pass(mean, None, taps, predicted)

    def central(self) -> "Posterior":
        """The cheapest posterior that predicts the same classes. By default, the plain network."""
        return Tempered()


class Spread(Record, ABC):
    """A Gaussian around a network's outputs, whose covariance follows from its features."""

    @abstractmethod
    def around(self, mean: Tensor, features: Tensor) -> Gaussian:
        """The Gaussian with this mean."""


class Tempered(Posterior):
    """The network's outputs, plus a bias, over a temperature, and perhaps with a spread."""

    single_pass = linear = light = True

    temperature: float = 1.0
    bias: Tensor | None = None  # For each class. The labels stay the network's own.
    head: Site | None = None  # The spread reads the features here.
    spread: Spread | None = None

    def features_at(self) -> Site | None:
        return self.head

    def outputs(self, batch: Batch) -> Outputs:
        return self.read(batch, None)[0]

    def read(self, batch: Batch, keeper: Keeper | None) -> tuple[Outputs, Pass]:
        return self.applied(batch.run(keeper, self.head), batch.final)

    def applied(self, seen: Pass, final: Place) -> tuple[Outputs, Pass]:
        """The same for a pass that has been made already."""
        mean = final(seen.outputs)
        if self.bias is not None:
            mean = mean + final(self.bias)
        if self.temperature != 1:
            mean = mean / self.temperature
            seen = replace(seen, outputs=seen.outputs / self.temperature)
        if self.spread is None or seen.features is None:
            return Gaussian(mean), seen
        return self.spread.around(mean, seen.features), seen


class Scores(NamedTuple):
    """What the taps say of one batch."""

    residual: Tensor  # (n, 1)
    by_tap: Tensor  # (n, taps)
    views: Tensor | None = None  # (n, views), if they have a novelty of their own: the largest.
    cells: Tensor | None = None  # (n, columns), if the last view is the worst of a table's cells.
    noise_scale: Tensor | None = None  # (n, outputs), if a regression's noise follows the input.


class Names(NamedTuple):
    """The words for the columns of `Scores` and of `Residual.explained`."""

    taps: list[str]
    reasons: list[str]  # For each view. The last has one for each column, if it is the worst cell.
    monitors: list[str]  # For each column of the bins.


class Residual(Record, ABC):
    """The variance that RGPR adds to a base method's. It is read off the network's taps."""

    plan: Plan
    shares: Tensor | None  # Each output's share of it, if they have units of their own.

    @abstractmethod
    def keep(self, tap: Tap, h: Activations) -> Tensor:
        """What a pass keeps of this tap."""

    @abstractmethod
    def measure(self, seen: Pass) -> Tensor:
        """All that tuning needs of a pass, (n, k)."""

    @abstractmethod
    def scores(self, seen: Pass) -> Scores:
        """The variance, and all else that the taps say."""

    def explained(self, seen: Pass, scores: Scores) -> Columns:
        """The "column" of each row's worst cell, and the "bins" that the drift counts, if any."""
        return {}

    def names(self) -> Names:
        """What those stand for."""
        return Names([tap.name for tap in self.plan.taps], [], [])


class Answer(NamedTuple):
    """A model's distribution over the outputs of one batch."""

    outputs: Outputs  # The base method's.
    variance: Tensor  # With the residual, (n, outputs).
    seen: Pass
    scores: Scores | None


class Formula(Record):
    """A base method, what RGPR adds to it, and the link to the targets."""

    likelihood: Likelihood
    posterior: Any  # A `Posterior`, placed.
    residual: Residual | None

    def answer(self, outputs: Outputs, seen: Pass, final: Place) -> Answer:
        """Add the residual to what the posterior has read. The results are at `final`."""
        outputs = outputs.converted(final)
        if self.residual is None:
            return Answer(outputs, outputs.variance, seen, None)
        scores = self.residual.scores(seen)
        scores = scores._replace(residual=final(scores.residual))
        shares = self.residual.shares
        added = scores.residual if shares is None else scores.residual * final(shares)
        return Answer(outputs, outputs.variance + added, seen, scores)

    def columns(
        self, answer: Answer, final: Place, limit: float | None, draws: Draws | None = None
    ) -> Columns:
        """The mean, the variance, any probabilities, and the novelty.

        Args:
            answer: For one batch.
            final: Where its results are.
            limit: The variance of a row that has overflowed, or None if no row has.
            draws: If the link is to sample.
        """
        outputs, variance, seen, scores = answer
        columns = {"mean": outputs.mean, "variance": variance}
        columns |= self.likelihood.answers(outputs, scores and scores.residual, draws)
        if scores is not None and scores.views is not None:
            columns["views"] = final(scores.views)
        if limit is not None:
            columns = self._at_the_limit(columns, limit)
        if "views" in columns:
            columns["novelty"] = columns["views"].amax(dim=1)
        else:
            doubt = self.likelihood.doubt(columns)
            columns["novelty"] = doubt if limit is None else doubt.nan_to_num(limit, limit)
        if scores is not None and scores.noise_scale is not None:
            columns["noise_scale"] = final(scores.noise_scale)
        if getattr(self.posterior, "bias", None) is not None:
            columns["labels"] = final(self.likelihood.guess(seen.outputs))
        return columns

    def _at_the_limit(self, columns: Columns, limit: float) -> Columns:
        """A row that has overflowed gets what an ever farther input would tend to."""
        mean = columns["mean"]
        lost = (mean - mean).sum(dim=1, keepdim=True)  # It is NaN if a mean is not finite, else 0.
        found = {
            "mean": mean.nan_to_num(0, 0, 0),
            "variance": (columns["variance"] + lost).nan_to_num(limit, limit),
        }
        if "probs" in columns:
            undecided = self.likelihood.undecided(mean.shape[1])
            found["probs"] = (columns["probs"] + lost).nan_to_num(undecided)
        if "views" in columns:
            found["views"] = (columns["views"] + lost).nan_to_num(limit, limit)
        return found
