"""What a base method notes of its training data on the way, to check its own fit afterwards."""

from collections.abc import Iterator

import torch
from torch import Tensor

from rgpr.bases.overfitting import ExampleSample
from rgpr.formula import Posterior
from rgpr.intake.data.inputs import Example
from rgpr.intake.data.repeats import TrainingRows, checksums
from rgpr.likelihoods import Classes
from rgpr.predictor import Predictor
from rgpr.records import mapped

_ROWS = 128


class WorseThanNetworkError(ValueError):
    """Training has left a classifier much worse than the network that it started from."""


class TrainingNotes:
    """They are taken during the first whole pass over the data.

    Attributes:
        first: The first few examples.
        rows: Which rows there were.
        sample: Of a regression's examples.
    """

    def __init__(self) -> None:
        self.first: list[Example] = []
        self.rows, self.sample = TrainingRows(), ExampleSample()
        self._complete = False

    def taken_on(self, examples: Iterator[Example]) -> Iterator[Example]:
        """Pass the examples on."""
        for x, y in examples:
            if not self._complete:
                self.rows.count(checksums(x))
                if sum(len(kept) for _, kept in self.first) < _ROWS:
                    self.first.append((mapped(x, Tensor.clone), y.clone()))
                if y.is_floating_point():
                    self.sample.add(x, y)
            yield x, y
        self._complete = True

    def require_as_good(self, name: str, model: Predictor, plain: Posterior, remedy: str) -> None:
        """Refuse a classifier that is much worse than its `plain` network on the first examples."""
        if not isinstance(model.likelihood, Classes):
            return
        network = model.changed(posterior=plain, networks=model.reader.networks)
        right, sure, nll = self._scores(model)
        plain_right, plain_sure, plain_nll = self._scores(network)
        if right < plain_right - 0.1:
            problem = (
                f"it is right on {right:.0%} of the rows, and its network on {plain_right:.0%}"
            )
        elif right - sure > max(0, plain_right - plain_sure) + 0.2 and nll > plain_nll + 0.05:
            problem = f"it is right on {right:.0%} of the rows, but only {sure:.0%} sure"
        elif nll > plain_nll + 1:
            problem = f"its NLL is {nll:.1f}, and its network's {plain_nll:.2f}"
        else:
            return
        raise WorseThanNetworkError(f"{name} is worse than its network: {problem}. {remedy}")

    def _scores(self, model: Predictor) -> list[float]:
        """The accuracy, the mean confidence and the NLL."""
        probs = torch.cat([model.columns(x)[0]["probs"] for x, _ in self.first])
        labels = torch.cat([y for _, y in self.first])
        confidence, predicted = probs.max(dim=1)
        nll = -probs.gather(1, labels[:, None]).clamp(min=1e-300).log()
        return [each.double().mean().item() for each in (predicted == labels, confidence, nll)]
