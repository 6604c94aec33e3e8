"""One of several classes, through softmax."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rgpr._core.arguments import name_rows
from rgpr.likelihoods import outputs as links
from rgpr.likelihoods.likelihood import Likelihood
from rgpr.likelihoods.outputs import Outputs, Samples, class_logits

_DRAWS, _AT_ONCE = 1000, 25  # for the mutual information
_BAD_LUCK = 1e-3  # the risk of refusing the labels for a network that merely guesses


class Classes(Likelihood):
    """The outputs are logits, and a target is a class number."""

    HAS_LOGITS = HAS_CLASSES = True
    OBJECTIVES = ("entropy", "nll", "ood")

    def targets(self, values: Tensor, outputs: int | None, offset: int) -> Tensor:
        """As (n,) integers."""
        return class_labels(values.cpu(), outputs and max(2, outputs), offset)

    def check_labels(self, outputs: Tensor, targets: Tensor, inputs: int) -> None:
        """A weak network is at least as good as chance. Far below that, the labels are mixed up."""
        from scipy.special import bdtr

        size, predicted = class_logits(outputs).shape[1], self.predicted(outputs).cpu()
        guessed, true = (each.bincount(minlength=size) / len(each) for each in (predicted, targets))
        chance = max(1 / size, (guessed @ true).item())
        right = (predicted == targets).double().mean().item()
        if right < chance / 2 and bdtr(round(right * inputs), inputs, min(chance, 1)) < _BAD_LUCK:
            raise ValueError(
                f"The network is right on {right:.1%} of these rows, far worse than the "
                f"{chance:.1%} of chance, so their labels are not numbered as its logits are. "
                "Renumber them, or give them as names, with classes= of rgpr.fit in logit order."
            )

    def predicted(self, outputs: Tensor) -> Tensor:
        """The largest logit decides."""
        return class_logits(outputs).argmax(dim=1)

    def probs(
        self,
        outputs: Outputs,
        residual: Tensor | None,
        samples: int | None,
        generator: torch.Generator | None,
    ) -> Tensor:
        """By eq. 2, or by Algorithm 1."""
        if generator is None:
            return links.probit(outputs, residual)
        added = torch.zeros_like(outputs.mean) if residual is None else residual
        return links.monte_carlo(outputs, added[:, 0], samples, generator)

    def doubt(self, probs: Tensor | None, variance: Tensor, noise: Tensor | None) -> Tensor:
        """1 − the confidence."""
        assert probs is not None
        return doubt(probs)

    def nonconformity(
        self, targets: Tensor, mean: Tensor, std: Tensor | None, probs: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Minus the true class's probability, which is exact near both 0 and 1."""
        assert probs is not None
        return -probs.gather(1, targets[:, None])[:, 0], targets, torch.arange(len(targets))

    def information(self, outputs: Outputs, added: Tensor, noise: Tensor | None) -> Tensor:
        """The entropy of the mean probabilities, less the mean of their entropies."""
        draws = None if isinstance(outputs, Samples) and not added.any() else _DRAWS
        total = entropies = added.new_zeros(())
        drawn = 0
        for probs in links.drawn_probs(
            outputs, added[:, 0], draws, links.same_for_all_rows(), _AT_ONCE
        ):
            total, drawn = total + probs.sum(dim=0), drawn + len(probs)
            entropies = entropies + torch.special.entr(probs).sum(dim=(0, 2))
        found: Tensor = torch.special.entr(total / drawn).sum(dim=1) - entropies / drawn
        return found.clamp(min=0).nan_to_num(math.log(total.shape[1]))  # the limit after overflow

    def moments(self, outputs: Outputs, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        """As eq. 2 sees them."""
        return links.for_probit(outputs)

    def nll(self, targets: Tensor, means: Tensor, variance: Tensor) -> Tensor:
        """Under eq. 2."""
        return -links.log_probit(means, variance).gather(1, targets[:, None]).mean()

    def divergence(self, means: Tensor, variance: Tensor, wider: Tensor) -> Tensor:
        """Between the two sets of probabilities."""
        own = links.log_probit(means, variance)
        return (own.exp() * (own - links.log_probit(means, wider))).sum(dim=1).mean()

    def sizes(self, targets: Tensor, mean: Tensor) -> Tensor:
        """The spread of the logits."""
        return class_logits(mean).std(dim=1, keepdim=True)

    def drawn_gradient(self, d: Tensor, q: Tensor, random: np.random.RandomState) -> Tensor:
        """The probabilities less a one-hot label."""
        uniform = torch.from_numpy(random.random_sample((len(q), 1))).to(q)
        return q - functional.one_hot((q.cumsum(dim=1)[:, :-1] < uniform).sum(dim=1), q.shape[1])

    def hessian(self, outputs: Tensor, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        """Both are the probabilities."""
        probs = class_logits(outputs).softmax(dim=1)[:, -outputs.shape[1] :]
        return probs, probs

    def training_loss(self, outputs: Tensor, targets: Tensor, units: Tensor) -> Tensor:
        """The cross-entropy."""
        return functional.cross_entropy(class_logits(outputs), targets.to(outputs.device))


def doubt(probs: Tensor) -> Tensor:
    """1 − the largest probability, summed from the others so that it does not round to zero."""
    return probs.scatter(1, probs.argmax(dim=1, keepdim=True), 0.0).sum(dim=1)


def class_labels(labels: Tensor, classes: int | None, offset: int = 0) -> Tensor:
    """Return labels as (n,) integers below `classes`; `offset` is their first row's number."""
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
