"""Several labels, of which any number may apply, each through a sigmoid of its own."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rgpr._core.arguments import name_rows
from rgpr.likelihoods.classes import Classes
from rgpr.likelihoods.likelihood import Likelihood
from rgpr.likelihoods.outputs import Gaussian, Outputs, Samples, for_probit


class Labels(Likelihood):
    """Each output is one label's logit, and a target says for each whether it applies."""

    HAS_LOGITS = True
    _BINARY = Classes()  # each label alone is a classifier with one logit

    def targets(self, values: Tensor, outputs: int | None, offset: int) -> Tensor:
        """As (n, labels) booleans."""
        if values.ndim != 2 or outputs not in (None, values.shape[1]):
            raise ValueError(
                f"Multi-label targets must have the shape (rows, {outputs}), with 1 for each label "
                f"that applies, and not {tuple(values.shape)}."
            )
        if (bad := ((values != 0) & (values != 1)).any(dim=1)).any():
            raise ValueError(f"Multi-label targets must be 0 or 1: mend {name_rows(bad, offset)}.")
        return values.cpu().bool()

    def could_be_targets(self, shape: Sequence[int], outputs: int | None) -> bool:
        """One number for each row and label."""
        return len(shape) == 2 and outputs in (None, shape[1])

    def probs(
        self,
        outputs: Outputs,
        residual: Tensor | None,
        samples: int | None,
        generator: torch.Generator | None,
    ) -> Tensor:
        """Each label's own probability, which tends to 1/2 as the variance grows."""
        added = None if residual is None else residual.expand_as(outputs.mean).reshape(-1, 1)
        both = self._BINARY.probs(_one_by_one(outputs), added, samples, generator)
        return both[:, 1].reshape(outputs.mean.shape)

    def labels(self, probs: Tensor) -> Tensor:
        """Whether each applies."""
        return probs > 0.5

    def confidence(self, probs: Tensor, labels: Tensor) -> Tensor:
        """In the least certain of a row's labels."""
        return probs.where(labels, 1 - probs).amin(dim=-1)

    def entropy(self, probs: Tensor) -> Tensor:
        """Summed over the labels."""
        return super().entropy(probs) + super().entropy(1 - probs)

    def doubt(self, probs: Tensor | None, variance: Tensor, noise: Tensor | None) -> Tensor:
        """The number of labels that are expected to be wrong."""
        assert probs is not None
        return probs.minimum(1 - probs).sum(dim=1)

    def nonconformity(
        self, targets: Tensor, mean: Tensor, std: Tensor | None, probs: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Minus the probability of each label that applies."""
        assert probs is not None
        rows, labels = targets.nonzero().T
        return -probs[targets], labels, rows

    def information(self, outputs: Outputs, added: Tensor, noise: Tensor | None) -> Tensor:
        """Summed over the labels."""
        each = added.expand_as(outputs.mean).reshape(-1, 1)
        found = self._BINARY.information(_one_by_one(outputs), each, None)
        return found.reshape(outputs.mean.shape).sum(dim=1)

    def moments(self, outputs: Outputs, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        """As eq. 2 sees each label."""
        means, variance = for_probit(_one_by_one(outputs))
        return means.reshape(-1, *outputs.mean.shape), variance.reshape(outputs.mean.shape)

    def nll(self, targets: Tensor, means: Tensor, variance: Tensor) -> Tensor:
        """Summed over the labels."""
        return -_log_probs(means * (2 * targets - 1), variance).sum(dim=1).mean()

    def divergence(self, means: Tensor, variance: Tensor, wider: Tensor) -> Tensor:
        """Summed over the labels, and over whether each applies."""
        both = torch.cat([means, -means], dim=2)
        own, other = (_log_probs(both, each.repeat(1, 2)) for each in (variance, wider))
        return (own.exp() * (own - other)).sum(dim=1).mean()

    def sizes(self, targets: Tensor, mean: Tensor) -> Tensor:
        """The mean size of the logits."""
        return mean.abs().mean(dim=1, keepdim=True)

    def drawn_gradient(self, d: Tensor, q: Tensor, random: np.random.RandomState) -> Tensor:
        """Any draw will do that has the gradient's variance."""
        return d.sqrt() * torch.from_numpy(random.choice([-1.0, 1.0], d.shape)).to(d)

    def hessian(self, outputs: Tensor, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        """The labels are independent, so it is diagonal."""
        return outputs.sigmoid() * (-outputs).sigmoid(), torch.zeros_like(outputs)

    def training_loss(self, outputs: Tensor, targets: Tensor, units: Tensor) -> Tensor:
        """The binary cross-entropy."""
        return functional.binary_cross_entropy_with_logits(outputs, targets.to(outputs))


def _one_by_one(outputs: Outputs) -> Outputs:
    """With each label of each row as a row of its own."""
    if isinstance(outputs, Samples):
        return Samples(outputs.values.flatten(1)[..., None])
    return Gaussian(outputs.mean.reshape(-1, 1), outputs.variance.reshape(-1, 1))


def _log_probs(means: Tensor, variance: Tensor) -> Tensor:
    each = functional.logsigmoid(means * (1 + math.pi / 8 * variance).rsqrt())
    return each.logsumexp(dim=0) - math.log(len(each))
