"""Several labels, of which any number may apply, each through a sigmoid of its own."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rgpr.checks import name_rows
from rgpr.likelihoods.classes import Classes
from rgpr.likelihoods.likelihood import Columns, Likelihood
from rgpr.outputs import Draws, Outputs, log_mean

_BINARY = Classes()  # Each label alone is a classifier with one logit.


class Labels(Likelihood):
    """Each output is one label's logit, and a target says for each label whether it applies."""

    NAME = "multilabel"
    ANSWERS = Classes.ANSWERS

    def class_count(self, outputs: int) -> int:
        return max(outputs, 1)

    def could_be_targets(self, shape: tuple[int, ...], outputs: int) -> bool:
        return len(shape) == 2 and outputs in (0, shape[1])

    def targets(self, values: Tensor, outputs: int, offset: int) -> Tensor:
        if not self.could_be_targets(values.shape, outputs):
            raise ValueError(
                f"Multi-label targets must have the shape (rows, {outputs}), with 1 for each label "
                f"that applies, and not {tuple(values.shape)}."
            )
        bad = ((values != 0) & (values != 1)).any(dim=1)
        if bad.any():
            raise ValueError(f"Multi-label targets must be 0 or 1: mend {name_rows(bad, offset)}.")
        return values.cpu().bool()

    def answers(self, outputs: Outputs, residual: Tensor | None, draws: Draws | None) -> Columns:
        if draws is None:
            means, variance = self.moments(outputs)
            variance = variance if residual is None else variance + residual
            return {"probs": _shrunk(means, variance).sigmoid().mean(dim=0)}
        if residual is not None:
            residual = residual.expand_as(outputs.mean).reshape(-1, 1)
        both = _BINARY.answers(outputs.one_by_one(), residual, draws)["probs"]
        return {"probs": both[:, 1].reshape(outputs.mean.shape)}

    def doubt(self, columns: Columns) -> Tensor:
        """The number of labels that are expected to be wrong."""
        probs = columns["probs"]
        return probs.minimum(1 - probs).sum(dim=1)

    def guess(self, logits: Tensor) -> Tensor:
        return logits > 0

    def decided(self, columns: Columns) -> Columns:
        """A row's confidence is that of its least certain label."""
        probs = columns["probs"]
        labels = columns["labels"] if "labels" in columns else probs > 0.5  # noqa: SIM401
        return {"labels": labels, "confidence": probs.where(labels, 1 - probs).amin(dim=-1)}

    def tally(self, columns: Columns) -> Tensor:
        return self.decided(columns)["labels"].sum(dim=0)

    def entropy(self, probs: Tensor) -> Tensor:
        return _BINARY.entropy(probs) + _BINARY.entropy(1 - probs)

    def information(self, outputs: Outputs, added: Tensor) -> Tensor:
        added = added.expand_as(outputs.mean).reshape(-1, 1)
        each = _BINARY.information(outputs.one_by_one(), added)
        return each.reshape(outputs.mean.shape).sum(dim=1)

    def nonconformity(self, columns: Columns, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rows, labels = targets.nonzero().T
        return -columns["probs"][targets], labels, rows

    def moments(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        means, variance = _BINARY.moments(outputs.one_by_one())
        return means.reshape(-1, *outputs.mean.shape), variance.reshape(outputs.mean.shape)

    def nll(self, means: Tensor, variance: Tensor, targets: Tensor) -> Tensor:
        return -_log_probs(means * (2 * targets - 1), variance).sum(dim=1).mean()

    def divergence(self, means: Tensor, variance: Tensor, wider: Tensor) -> Tensor:
        both = torch.stack([means, -means], dim=1)  # A label applies, or it does not.
        own = _log_probs(both, variance)
        return (own.exp() * (own - _log_probs(both, wider))).sum(dim=(0, 2)).mean()

    def sizes(self, mean: Tensor, targets: Tensor) -> Tensor:
        return mean.abs().mean(dim=1, keepdim=True)

    def hessian(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        return outputs.sigmoid() * (-outputs).sigmoid(), torch.zeros_like(outputs)

    def drawn_gradient(self, outputs: Tensor, random: np.random.RandomState) -> Tensor:
        d, _ = self.hessian(outputs)
        return d.sqrt() * torch.from_numpy(random.choice([-1.0, 1.0], d.shape)).to(d)

    def training_loss(self, outputs: Tensor, targets: Tensor, units: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(outputs, targets.to(outputs))


def _shrunk(means: Tensor, variance: Tensor) -> Tensor:
    return means * (1 + math.pi / 8 * variance).rsqrt()


def _log_probs(means: Tensor, variance: Tensor) -> Tensor:
    return log_mean(functional.logsigmoid(_shrunk(means, variance)))
