"""One of several classes, through softmax."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rgpr.checks import name_rows
from rgpr.likelihoods.likelihood import Columns, Likelihood
from rgpr.outputs import Draws, Outputs, Samples, class_logits, drawn_probs, log_probit, shrunk

_DRAWS, _DRAWS_AT_ONCE = 1000, 25  # These are for the mutual information.
_BAD_LUCK = 1e-3  # The risk of refusing the labels for a network that merely guesses.


class Classes(Likelihood):
    """The outputs are logits, and a target is a class number."""

    NAME = "classification"
    OBJECTIVES = ("entropy", "nll", "ood")
    ANSWERS = ("labels", "probs", "confidence")

    def class_count(self, outputs: int) -> int:
        return max(outputs, 2)

    def layout(self, shape: list[int], axis: int | None) -> tuple[list[int] | None, int | None]:
        return (None, None) if axis is None else (shape[1:], axis)

    def targets(self, values: Tensor, outputs: int, offset: int) -> Tensor:
        return class_labels(values.cpu(), outputs and self.class_count(outputs), offset)

    def check_labels(self, outputs: Tensor, targets: Tensor, inputs: int) -> None:
        """A weak network is at least as good as chance. Far below that, the labels are mixed up."""
        from scipy.special import bdtr

        size, predicted = self.class_count(outputs.shape[1]), self.predicted(outputs).cpu()
        agreeing = predicted.bincount(minlength=size) @ targets.bincount(minlength=size)
        chance = max(1 / size, agreeing.item() / len(targets) ** 2)
        right = (predicted == targets).double().mean().item()
        if right < chance / 2 and bdtr(round(right * inputs), inputs, chance) < _BAD_LUCK:
            raise ValueError(
                f"The network is right on {right:.1%} of these rows, far worse than the "
                f"{chance:.1%} of chance, so their labels are not numbered as its logits are. "
                "Renumber them, or give them as names, with classes= of rgpr.fit in logit order."
            )

    def predicted(self, outputs: Tensor) -> Tensor:
        return class_logits(outputs).argmax(dim=1)

    guess = predicted  # type: ignore[assignment]

    def answers(self, outputs: Outputs, residual: Tensor | None, draws: Draws | None) -> Columns:
        """The probabilities, by eq. 2 or by Algorithm 1."""
        if draws is not None:
            return {"probs": _monte_carlo(outputs, residual, draws)}
        logits, variance = outputs.for_probit()
        if residual is not None:
            variance = variance + residual
        probs = shrunk(logits, variance).softmax(dim=-1)
        return {"probs": probs if probs.ndim == 2 else probs.mean(dim=0)}

    def undecided(self, outputs: int) -> float:
        return 1 / self.class_count(outputs)

    def doubt(self, columns: Columns) -> Tensor:
        """1 − the confidence. It is summed from the other classes, or it would round to zero."""
        probs = columns["probs"]
        return probs.scatter(1, probs.argmax(dim=1, keepdim=True), 0.0).sum(dim=1)

    def decided(self, columns: Columns) -> Columns:
        probs = columns["probs"]
        labels = columns["labels"] if "labels" in columns else probs.argmax(dim=-1)
        return {"labels": labels, "confidence": probs.gather(-1, labels[..., None])[..., 0]}

    def tally(self, columns: Columns) -> Tensor:
        return self.decided(columns)["labels"].bincount(minlength=columns["probs"].shape[1])

    def information(self, outputs: Outputs, added: Tensor) -> Tensor:
        """The entropy of the mean probabilities, less the mean of their entropies."""
        draws = Draws(None, torch.Generator().manual_seed(0))
        samples = None if isinstance(outputs, Samples) and not added.any() else _DRAWS

        def shared(shape: tuple[int, ...]) -> Tensor:  # So no row depends on its batch.
            return draws.normal((shape[0], 1, shape[2])).expand(shape)

        total = entropies = added.new_zeros(())
        drawn = 0
        for probs in drawn_probs(outputs, added, samples, shared, _DRAWS_AT_ONCE):
            total = total + probs.sum(dim=0)
            entropies = entropies + self.entropy(probs).sum(dim=0)
            drawn += len(probs)
        found = self.entropy(total / drawn) - entropies / drawn
        return found.clamp(min=0).nan_to_num(math.log(total.shape[1]))

    def nonconformity(self, columns: Columns, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Minus the true class's probability, which is exact near both 0 and 1."""
        rows = torch.arange(len(targets))
        return -columns["probs"][rows, targets], targets, rows

    def moments(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        logits, variance = outputs.for_probit()
        return logits.reshape(-1, *outputs.mean.shape), variance

    def nll(self, means: Tensor, variance: Tensor, targets: Tensor) -> Tensor:
        return functional.nll_loss(log_probit(means, variance), targets)

    def divergence(self, means: Tensor, variance: Tensor, wider: Tensor) -> Tensor:
        own = log_probit(means, variance)
        return (own.exp() * (own - log_probit(means, wider))).sum(dim=1).mean()

    def sizes(self, mean: Tensor, targets: Tensor) -> Tensor:
        return class_logits(mean).std(dim=1, keepdim=True)

    def harm(self, shifts: Tensor, variance: Tensor) -> float:
        if shifts.shape[2] > 1:  # Softmax ignores a shift of all logits.
            shifts = shifts - shifts.mean(dim=2, keepdim=True)
        return super().harm(shifts, variance)

    def hessian(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        probs = class_logits(outputs).softmax(dim=1)[:, -outputs.shape[1] :]
        return probs, probs

    def drawn_gradient(self, outputs: Tensor, random: np.random.RandomState) -> Tensor:
        probs = outputs.softmax(dim=1)
        uniform = torch.from_numpy(random.random_sample((len(probs), 1))).to(probs)
        labels = (probs.cumsum(dim=1)[:, :-1] < uniform).sum(dim=1)
        return probs - functional.one_hot(labels, probs.shape[1])

    def training_loss(self, outputs: Tensor, targets: Tensor, units: Tensor) -> Tensor:
        return functional.cross_entropy(class_logits(outputs), targets.to(outputs.device))


def _monte_carlo(outputs: Outputs, residual: Tensor | None, draws: Draws) -> Tensor:
    if residual is None:
        residual = torch.zeros_like(outputs.mean[:, :1])
    total, drawn = torch.zeros_like(class_logits(outputs.mean)), 0
    for probs in drawn_probs(outputs, residual, draws.samples, draws.normal):
        total += probs.sum(dim=0)
        drawn += len(probs)
    return total / drawn


def class_labels(labels: Tensor, classes: int, offset: int = 0) -> Tensor:
    """Labels as (n,) integers below `classes`, which is 0 if their number is not known yet."""
    if labels.ndim == 0 or labels.numel() != len(labels):
        raise ValueError(
            f"Labels must be one class number per row, not of shape {tuple(labels.shape)}. Use "
            "argmax on one-hot labels, likelihood='multilabel' if several can apply, or "
            "likelihood='regression' for real-valued targets."
        )
    labels = labels.flatten()
    whole = labels.long()
    bad = (whole != labels) | (whole < 0) | (whole >= (classes or math.inf))
    if bad.any():
        span = f"from 0 to {classes - 1}" if classes else "from 0"
        raise ValueError(
            f"Labels must be whole numbers {span}, but are out of range in "
            f"{name_rows(bad, offset)} (the first is {labels[bad][0].item():g}). Renumber the "
            "classes, or use likelihood='regression' for real-valued targets."
        )
    return whole
