"""Warning of a base method that classifies much worse than its plain network."""

from __future__ import annotations

from typing import Protocol

import torch
from torch import Tensor

from rgpr._core.arguments import warn
from rgpr._core.likelihoods import class_logits
from rgpr._core.outputs import Outputs, probit
from rgpr._data import nested
from rgpr._data.nested import Inputs

_ROWS = 128


class Judged(Protocol):
    """What the comparison needs of a base method."""

    @property
    def remedy(self) -> str | None: ...  # noqa: D102
    def outputs(self, x: Inputs, samples: int | None, seed: int) -> Outputs: ...  # noqa: D102
    def plain_outputs(self, x: Inputs, outputs: Outputs) -> Tensor: ...  # noqa: D102


class Comparison:
    """A base method's probabilities and its network's, on the same labelled rows."""

    def __init__(self, base: Judged) -> None:
        self._base = base
        self._rows: list[Tensor] = []

    def add(self, x: Inputs, outputs: Outputs, labels: Tensor) -> None:
        """Take in one batch, with the base's outputs on it."""
        plain = class_logits(self._base.plain_outputs(x, outputs)).cpu().double().softmax(dim=1)
        self._rows.append(torch.stack([_scores(probit(outputs), labels), _scores(plain, labels)]))

    def judge(self, *, held_out: bool) -> None:
        """Warn if the base is far less accurate, or far less sure than it is right.

        A network is too sure of its own training rows, so there more doubt is let pass.
        """
        ours, plain = torch.cat(self._rows, dim=2).mean(dim=2).tolist()
        doubt = ours[0] - ours[1] - max(0, plain[0] - plain[1])
        name, rows = type(self._base).__name__, "validation" if held_out else "first"
        if ours[0] < plain[0] - 0.1:
            warn(
                f"{name} classifies {ours[0]:.0%} of the {rows} examples correctly, its network "
                f"{plain[0]:.0%}: {self._base.remedy}."
            )
        elif doubt > (0.05 if held_out else 0.2) and ours[2] > plain[2] + 0.05:
            warn(
                f"{name} is underconfident. It is right on {ours[0]:.0%} of the {rows} examples "
                f"but {ours[1]:.0%} sure, and its NLL is {ours[2]:.2f} where its network's is "
                f"{plain[2]:.2f}: {self._base.remedy}."
            )


class Witnesses:
    """The first few examples that a method reads, kept until it can predict."""

    def __init__(self) -> None:
        self._batches: list[tuple[Inputs, Tensor]] = []

    def note(self, x: Inputs, labels: Tensor) -> None:
        """Keep a batch, if more are needed."""
        if sum(len(y) for _, y in self._batches) < _ROWS:
            self._batches.append((nested.mapped(x, lambda _, tensor: tensor.clone()), labels))

    def judge(self, base: Judged, *, held_out: bool) -> None:
        """Compare the method with its network on them."""
        comparison = Comparison(base)
        for x, labels in self._batches:
            comparison.add(x, base.outputs(x, None, 0), labels)
        if self._batches:
            comparison.judge(held_out=held_out)


def _scores(probs: Tensor, labels: Tensor) -> Tensor:
    """Whether each row is right, its confidence, and its NLL: (3, n)."""
    confidence, predicted = probs.max(dim=1)
    nll = -probs.gather(1, labels[:, None])[:, 0].clamp(min=1e-300).log()
    return torch.stack([(predicted == labels).double(), confidence, nll])
