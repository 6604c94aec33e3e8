"""What every likelihood knows. Throughout, `noise` is a standard deviation for each output."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from rgpr.likelihoods.outputs import Outputs


class Likelihood(ABC):
    """It checks targets, and has the link, the NLL and the conformal score. It holds no state."""

    HAS_NOISE: ClassVar[bool]  # whether targets scatter around the outputs by an unknown amount
    OBJECTIVES: ClassVar[tuple[str, ...]]  # by which RGPR can be tuned, the default first

    @abstractmethod
    def targets(self, values: Tensor, outputs: int | None, offset: int) -> Tensor:
        """Checked targets on the CPU. `offset` is their first row's number, for an error."""

    @abstractmethod
    def could_be_targets(self, shape: Sequence[int], outputs: int | None) -> bool:
        """Whether an array of this shape could hold them."""

    @abstractmethod
    def predicted(self, outputs: Tensor) -> Tensor | None:
        """Each row's class, if there are classes."""

    @abstractmethod
    def probs(
        self,
        outputs: Outputs,
        residual: Tensor | None,
        samples: int | None,
        generator: torch.Generator | None,
    ) -> Tensor | None:
        """Class probabilities, if there are classes: sampled if there is a generator."""

    @abstractmethod
    def doubt(self, probs: Tensor | None, variance: Tensor, noise: Tensor | None) -> Tensor | None:
        """The novelty of a model that has no score of its own, (n,)."""

    @abstractmethod
    def nonconformity(
        self, targets: Tensor, mean: Tensor, variance: Tensor, probs: Tensor | None
    ) -> Tensor:
        """How badly each true target fits. `variance` includes any noise."""

    @abstractmethod
    def information(self, outputs: Outputs, added: Tensor, noise: Tensor | None) -> Tensor:
        """The mutual information between each row's target and the outputs, in nats, (n,)."""

    @abstractmethod
    def moments(self, outputs: Outputs, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        """The means (samples, n, outputs) and the variance (n, outputs) that `nll` takes."""

    @abstractmethod
    def nll(self, targets: Tensor, means: Tensor, variance: Tensor) -> Tensor:
        """The mean negative log-likelihood of the targets."""

    @abstractmethod
    def divergence(self, means: Tensor, variance: Tensor, wider: Tensor) -> Tensor:
        """By how much the variance `wider` would raise the NLL, if `variance` were right."""

    @abstractmethod
    def sizes(self, targets: Tensor, mean: Tensor) -> Tensor:
        """Numbers, (n, k), that are huge for a row which would decide the mean NLL alone."""

    @abstractmethod
    def slight(self, variance: Tensor) -> float:
        """An added variance that hardly changes a prediction whose `moments` have this one."""

    @abstractmethod
    def drawn_gradient(self, d: Tensor, q: Tensor, random: np.random.RandomState) -> Tensor:
        """The NLL's gradient for a target drawn from the network, given its `hessian`."""

    @abstractmethod
    def hessian(self, outputs: Tensor, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        """The NLL's Hessian in the outputs, as d and q in diag(d) − qqᵀ: both (n, outputs)."""

    @abstractmethod
    def training_loss(self, outputs: Tensor, targets: Tensor, units: Tensor) -> Tensor:
        """What SGD minimises. `units` is the spread of each column of the targets."""
