"""What every likelihood knows. Throughout, `noise` is a standard deviation for each output."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from rgpr.likelihoods.outputs import Outputs


class Likelihood:
    """It checks targets, and has the link, the NLL and the conformal score. It holds no state.

    This base class is itself the likelihood of an encoder, whose outputs predict nothing.
    """

    HAS_LOGITS: ClassVar[bool] = False  # whether the outputs become probabilities
    HAS_CLASSES: ClassVar[bool] = False  # of which exactly one applies to each row
    HAS_NOISE: ClassVar[bool] = False  # whether targets scatter around the outputs
    OBJECTIVES: ClassVar[tuple[str, ...]] = ("nll",)  # for tuning RGPR, the default first

    @property
    def has_targets(self) -> bool:
        """An encoder has none."""
        return self.HAS_LOGITS or self.HAS_NOISE

    # Reading data

    def targets(self, values: Tensor, outputs: int | None, offset: int) -> Tensor:
        """Checked targets on the CPU. `offset` is their first row's number, for an error."""
        raise _no_targets()

    def could_be_targets(self, shape: Sequence[int], outputs: int | None) -> bool:
        """Whether an array of this shape could hold them. By default, one number for each row."""
        return tuple(shape[1:]) in ((), (1,))

    def check_labels(self, outputs: Tensor, targets: Tensor, inputs: int) -> None:
        """Refuse held-out labels that cannot be the network's. They come from so many `inputs`."""

    # Predicting

    def predicted(self, outputs: Tensor) -> Tensor | None:
        """Each row's class, if there are classes."""
        return None

    def probs(
        self,
        outputs: Outputs,
        residual: Tensor | None,
        samples: int | None,
        generator: torch.Generator | None,
    ) -> Tensor | None:
        """The probabilities, if there are logits. They are sampled if there is a generator."""
        return None

    def labels(self, probs: Tensor) -> Tensor:
        """The best guess."""
        return probs.argmax(dim=-1)

    def confidence(self, probs: Tensor, labels: Tensor) -> Tensor:
        """The probability of a guess."""
        return probs.gather(-1, labels[..., None])[..., 0]

    def entropy(self, probs: Tensor) -> Tensor:
        """In nats."""
        return -probs.xlogy(probs).sum(dim=-1)

    def doubt(self, probs: Tensor | None, variance: Tensor, noise: Tensor | None) -> Tensor | None:
        """The novelty of a model that has no score of its own, (n,)."""
        return variance.mean(dim=1)

    def information(self, outputs: Outputs, added: Tensor, noise: Tensor | None) -> Tensor:
        """The mutual information between each row's target and the outputs, in nats, (n,)."""
        raise AttributeError(*_no_targets().args)

    # Tuning and calibrating

    def nonconformity(
        self, targets: Tensor, mean: Tensor, std: Tensor | None, probs: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """How badly each true target fits, its class and its row. `std` is a regression's error."""
        raise _no_targets()

    def moments(self, outputs: Outputs, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        """The means (samples, n, outputs) and the variance (n, outputs) that `nll` takes."""
        return outputs.mean[None], outputs.variance + (0 if noise is None else noise.square())

    def nll(self, targets: Tensor, means: Tensor, variance: Tensor) -> Tensor:
        """The mean negative log-likelihood of the targets."""
        raise _no_targets()

    def divergence(self, means: Tensor, variance: Tensor, wider: Tensor) -> Tensor:
        """By how much the variance `wider` would raise the NLL, if `variance` were right.

        Without an NLL, it is the variance that is added.
        """
        return (wider - variance).mean()

    def sizes(self, targets: Tensor, mean: Tensor) -> Tensor:
        """Numbers, (n, k), that are huge for a row which would decide the mean NLL alone."""
        raise _no_targets()

    def slight(self, variance: Tensor) -> float:
        """An added variance that hardly changes a prediction. This one shrinks a logit by 2 %."""
        return 0.1

    # Posteriors over weights

    def hessian(self, outputs: Tensor, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        """The NLL's Hessian in the outputs, as d and q in diag(d) − qqᵀ: both (n, outputs)."""
        raise _no_targets()

    def drawn_gradient(self, d: Tensor, q: Tensor, random: np.random.RandomState) -> Tensor:
        """The NLL's gradient for a target drawn from the network, given its `hessian`."""
        raise _no_targets()

    def training_loss(self, outputs: Tensor, targets: Tensor, units: Tensor) -> Tensor:
        """What SGD minimises. `units` is the spread of each column of the targets."""
        raise _no_targets()


def _no_targets() -> ValueError:
    return ValueError(
        "That needs targets, and a model with likelihood=None has none. It gives novelty, p_value "
        "and by_tap. For more, put a head on the network, and name its likelihood."
    )
