"""What a base method notes of its training data on the way, to check its own fit afterwards."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from rgpr._passes.data import nested
from rgpr._passes.data.nested import Inputs
from rgpr._passes.data.seen import Seen, checksums
from rgpr.posteriors.overfitting import Sample

_ROWS = 128


class WorseThanNetworkError(ValueError):
    """Training has left a classifier much worse than the network that it started from."""


class Witnesses:
    """Takes notes during the first whole pass over the data.

    Attributes:
        first: The first few examples.
        seen: Which rows there were.
        sample: Of a regression's examples.
    """

    def __init__(self) -> None:
        self.first: list[tuple[Inputs, Tensor]] = []
        self.seen, self.sample, self._complete = Seen(), Sample(), False

    def watch(self, examples: Iterator[tuple[Inputs, Tensor]]) -> Iterator[tuple[Inputs, Tensor]]:
        """Pass the examples on."""
        for x, y in examples:
            if not self._complete:
                self.seen.note(checksums(x))
                if sum(len(kept) for _, kept in self.first) < _ROWS:
                    self.first.append((nested.cloned(x), y.clone()))
                if y.is_floating_point():
                    self.sample.add(x, y)
            yield x, y
        self._complete = True

    def shortcoming(
        self, probs: Callable[[Inputs], Tensor], plain_probs: Callable[[Inputs], Tensor]
    ) -> str:
        """How a classifier is much worse than its plain network on the first examples, if it is."""
        labels = torch.cat([y for _, y in self.first])
        (right, sure, nll), (plain_right, plain_sure, plain_nll) = (
            _scores(torch.cat([predict(x) for x, _ in self.first]), labels)
            for predict in (probs, plain_probs)
        )
        if right < plain_right - 0.1:
            return f"it is right on {right:.0%} of the rows, and its network on {plain_right:.0%}"
        if right - sure > max(0, plain_right - plain_sure) + 0.2 and nll > plain_nll + 0.05:
            return f"it is right on {right:.0%} of the rows, but only {sure:.0%} sure"
        if nll > plain_nll + 1:
            return f"its NLL is {nll:.1f}, and its network's {plain_nll:.2f}"
        return ""


def _scores(probs: Tensor, labels: Tensor) -> list[float]:
    """The accuracy, the mean confidence and the NLL."""
    confidence, predicted = probs.max(dim=1)
    nll = -probs.gather(1, labels[:, None]).clamp(min=1e-300).log()
    return [each.double().mean().item() for each in (predicted == labels, confidence, nll)]
