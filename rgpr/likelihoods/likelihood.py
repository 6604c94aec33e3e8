"""What every likelihood can do."""

from typing import ClassVar, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor

from rgpr.outputs import Draws, Outputs
from rgpr.records import Record

Columns: TypeAlias = dict[str, Tensor]  # A prediction's tensors by name, with the rows first.
_NO_TARGETS = (
    "That needs targets, and a model with likelihood=None has none. It gives novelty, p_value "
    "and by_tap. For more, put a head on the network, and name its likelihood."
)


class Likelihood(Record):
    """It checks targets, and has the link, the NLL and the conformal score.

    This base class is itself the likelihood of an encoder, whose outputs predict nothing.
    """

    NAME: ClassVar[str | None] = None
    OBJECTIVES: ClassVar[tuple[str, ...]] = ("nll",)  # For tuning RGPR, with the default first.
    ANSWERS: ClassVar[tuple[str, ...]] = ("mean",)  # The names under which a prediction has them.
    COVERING: ClassVar[str] = "sets(level)"

    # Reading data

    def class_count(self, outputs: int) -> int:
        """How many classes or labels a network with so many outputs has."""
        return 0

    def layout(self, shape: list[int], axis: int | None) -> tuple[list[int] | None, int | None]:
        """The shape to keep of a row's outputs, and their class axis if they have positions.

        Args:
            shape: Of the outputs, with the rows first.
            axis: Where the last weights have put the channels, if there are several long axes.
        """
        if axis is not None:
            raise ValueError(
                f"The network returned shape {tuple(shape)}, but only classification and "
                "regression can have positions. It must return (rows, outputs): pool its output."
            )
        return None, None

    def could_be_targets(self, shape: tuple[int, ...], outputs: int) -> bool:
        """Whether an array of this shape could hold targets. `outputs` is 0 until it is known."""
        return shape[1:] in ((), (1,))

    def targets(self, values: Tensor, outputs: int, offset: int) -> Tensor:
        """Checked targets on the CPU. `offset` is their first row's number, for an error."""
        raise ValueError(_NO_TARGETS)

    def check_labels(self, outputs: Tensor, targets: Tensor, inputs: int) -> None:
        """Refuse held-out labels that cannot be the network's. They come from so many `inputs`."""

    # Predicting

    def predicted(self, outputs: Tensor) -> Tensor | None:
        """Each row's class, if exactly one applies."""
        return None

    def answers(self, outputs: Outputs, residual: Tensor | None, draws: Draws | None) -> Columns:
        """What the link adds to the mean and the variance. It samples if there are `draws`."""
        return {}

    def undecided(self, outputs: int) -> float:
        """The probability that ever farther inputs tend to."""
        return 0.5

    def doubt(self, columns: Columns) -> Tensor:
        """The novelty of a model that has no score of its own, (n,)."""
        return columns["variance"].mean(dim=1)

    def guess(self, logits: Tensor) -> Tensor:
        """The labels that a network means by these logits."""
        raise AttributeError(_NO_TARGETS)

    def decided(self, columns: Columns) -> Columns:
        """The "labels" and their "confidence", if there are labels."""
        return {}

    def tally(self, columns: Columns) -> Tensor:
        """How many rows get each class or label."""
        return torch.zeros(0, dtype=torch.long)

    def entropy(self, probs: Tensor) -> Tensor:
        """In nats."""
        return -probs.xlogy(probs).sum(dim=-1)

    def information(self, outputs: Outputs, added: Tensor) -> Tensor:
        """The mutual information between each row's target and its outputs, in nats, (n,)."""
        raise AttributeError(_NO_TARGETS)

    # Sets and intervals

    def nonconformity(self, columns: Columns, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """How badly each true target fits, with its class and its row."""
        raise ValueError(_NO_TARGETS)

    def covering(self, columns: Columns, thresholds: Tensor) -> Columns:
        """All targets whose nonconformity is within the thresholds."""
        return {"sets": -columns["probs"] <= thresholds}

    # Tuning. The means are (samples, n, outputs), and a variance is (n, outputs) or (n, 1).

    def moments(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        """The means and the variance that `nll` takes."""
        return outputs.mean[None], outputs.variance

    def nll(self, means: Tensor, variance: Tensor, targets: Tensor) -> Tensor:
        """The mean negative log-likelihood (NLL) of the targets."""
        raise ValueError(_NO_TARGETS)

    def divergence(self, means: Tensor, variance: Tensor, wider: Tensor) -> Tensor:
        """By how much the variance `wider` would raise the NLL, if `variance` were right."""
        return (wider - variance).mean()

    def sizes(self, mean: Tensor, targets: Tensor) -> Tensor:
        """Numbers, (n, k), that are huge for a row which would decide the mean NLL alone."""
        raise ValueError(_NO_TARGETS)

    def likeliest(self, mean: Tensor, variance: Tensor, targets: Tensor) -> Self:
        """The same likelihood, with the noise that suits these rows if it has noise."""
        return self

    def with_some_noise(self, mean: Tensor) -> Self:
        """The same likelihood, with a guess for a noise that no targets have shown."""
        return self

    def slight(self, variance: Tensor) -> float:
        """An added variance that hardly changes a prediction. This one shrinks a logit by 2 %."""
        return 0.1

    def shares(self, variance: Tensor) -> Tensor | None:
        """Each output's share of the residual, if the outputs have units of their own."""
        return None

    def harm(self, shifts: Tensor, variance: Tensor) -> float:
        """How far a posterior strays from its network. Up to 1, a logit shrinks by 5 % at most."""
        return (variance + shifts.square().mean(dim=0)).mean().item() / 0.25

    # Posteriors over weights

    def hessian(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """The NLL's Hessian in the outputs, as d and q in diag(d) − qqᵀ. Both are (n, outputs)."""
        raise ValueError(_NO_TARGETS)

    def drawn_gradient(self, outputs: Tensor, random: np.random.RandomState) -> Tensor:
        """A draw that has the covariance `hessian`, as the gradient for a drawn target does."""
        d, _ = self.hessian(outputs)
        return d.sqrt() * torch.from_numpy(random.standard_normal(d.shape)).to(d)

    def training_loss(self, outputs: Tensor, targets: Tensor, units: Tensor) -> Tensor:
        """What SGD minimises. `units` is the spread of each column of the targets."""
        raise ValueError(_NO_TARGETS)
