"""The base-method protocol."""

from __future__ import annotations

import warnings
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from rgpr._core.arguments import choice
from rgpr._core.likelihoods import LIKELIHOODS, class_labels, class_logits, real_targets
from rgpr._data import batches
from rgpr._network.running import forward, moved, require_finite_weights, require_module
from rgpr._network.tracing import Trace, trace
from rgpr.posteriors.model import Model
from rgpr.prediction import Outputs, probit

_CHECKED_ROWS = 128  # on which a fitted classifier is compared with its network


class BaseMethod(Model):
    """Uncertainty over a network's outputs, which `RGPR` can extend.

    A new method subclasses this and defines `outputs`, and `learn` if it needs the data.
    Both run with the network in eval mode and without gradients.

    Attributes:
        single_pass: Set this if `outputs` runs `mean_network` once on its rows. RGPR then reads
            its taps in that pass instead of making another.
    """

    single_pass: bool = False
    _REMEDY: ClassVar[str | None] = None  # for a posterior so wide that accuracy suffers
    _CONTROLS: ClassVar[str | None] = None  # a random operation that the method takes over
    _ARGUMENTS: ClassVar[tuple[str, ...]] = ("likelihood",)
    _STATE: ClassVar[tuple[str, ...]] = ("_fitted", "_input_shape", "_output_size", "_noise_std")

    # Until the data have been seen:
    _fitted = False
    _input_shape: list[int] | None = None
    _output_size: int | None = None
    _noise_std: Tensor | None = None
    _witnesses: list[tuple[Tensor, Tensor]] | None = None  # a few examples, during `fit` alone

    def __init__(self, network: nn.Module, likelihood: str = "classification") -> None:
        self.network = require_module(network)
        self.likelihood = choice("likelihood", likelihood, LIKELIHOODS)

    @abstractmethod
    def outputs(self, x: Tensor, samples: int | None, seed: int) -> Outputs:
        """A `Gaussian` or `Samples` for one batch. Random numbers must come from `seed` alone."""

    def learn(self, data: batches.Data) -> None:
        """Learn from `data`, which may be read several times, by assigning to attributes.

        By default this checks the data and, for regression, estimates the noise.
        """
        if self.likelihood == "regression":
            self._noise_std = self._residual_std(data)
        else:
            for _ in self.examples(data):
                pass

    def forward(self, x: Tensor) -> Tensor:
        """Run `mean_network` on `x`, converted to its type and device: (n, outputs)."""
        assert self.mean_network is not None
        return forward(self.mean_network, x)

    def examples(self, data: batches.Data) -> Iterator[tuple[Tensor, Tensor]]:
        """Checked batches: labels as (n,) integers, or targets as float64 (n, outputs)."""
        rows = 0
        for x, y in batches.examples(data):
            self._accept(x)
            if self.likelihood == "regression":
                y = real_targets(y, self._output_size)
            else:
                y = class_labels(y.cpu(), self._output_size and max(2, self._output_size), rows)
            if (
                self._witnesses is not None
                and sum(len(w) for w, _ in self._witnesses) < _CHECKED_ROWS
            ):
                self._witnesses.append((x.clone(), y))
            rows += len(x)
            yield x, y

    @property
    def mean_network(self) -> nn.Module | None:
        """The network whose layers RGPR taps."""
        return self.network

    @property
    def noise_std(self) -> Tensor | None:
        """The observation noise of a regression, (outputs,); None for a classifier."""
        return self._noise_std

    def fit(self, data: batches.Data) -> Self:
        """Fit to training data. If this fails, the model stays as it was."""
        with self._fitting() as draft:
            draft.learn(data if self._reads_once() else batches.repeatable(data))
        return self

    def tune(
        self,
        validation: batches.Data,
        outliers: batches.Data | None = None,
        objective: str | None = None,
    ) -> Self:
        """Choose a Laplace prior or a temperature by validation NLL; other bases have none."""
        if outliers is not None or objective not in (None, "nll"):
            raise ValueError(
                f"{type(self).__name__} is tuned by validation NLL alone. "
                "Outliers and other objectives are for RGPR(base).tune()."
            )
        with self._updating() as draft:
            draft._tune(validation)
            draft._warn_if_inaccurate()
        return self

    def to(self, device: str | torch.device) -> Self:
        """Compute on `device` from now on. The model moves a copy of the network, not yours."""
        self.network = moved(self.network, torch.device(device))
        return self

    def _tune(self, validation: batches.Data) -> None:
        self._require_ready("tune()")

    def _reads_once(self) -> bool:
        """Whether `learn` makes one pass, so that a generator need not be kept in memory."""
        return type(self).learn is BaseMethod.learn

    @contextmanager
    def _fitting(self) -> Iterator[Self]:
        with self._updating() as draft:
            draft._input_shape = draft._output_size = None
            draft._witnesses = [] if self._REMEDY and self.likelihood == "classification" else None
            yield draft
            draft._fitted = True
            draft._warn_if_inaccurate()

    def _warn_if_inaccurate(self) -> None:
        witnesses, self._witnesses = self._witnesses, None
        if not witnesses:
            return
        ours, plain = [], []
        for x, y in witnesses:
            probs = probit(self.outputs(x, None, 0), torch.zeros(len(x)))
            ours.append(probs.argmax(dim=1) == y)
            plain.append(class_logits(forward(self.network, x)).argmax(dim=1).cpu() == y)
        accuracy, reference = (torch.cat(hits).double().mean().item() for hits in (ours, plain))
        if accuracy < reference - 0.1:
            warnings.warn(
                f"{type(self).__name__} classifies {accuracy:.0%} of the first examples correctly, "
                f"its network {reference:.0%}: {self._REMEDY}.",
                stacklevel=2,
            )

    def _residual_std(self, data: batches.Data) -> Tensor:
        """The root mean square error of the mean prediction, per output; never quite zero."""
        squares = sizes = torch.zeros((), dtype=torch.float64)
        rows = 0
        for x, y in self.examples(data):
            squares = squares + (y - self._finite(self._regression_mean(x))).square().sum(dim=0)
            sizes, rows = sizes + y.square().sum(dim=0), rows + len(y)
        return (squares / rows).sqrt().maximum(1e-6 * (sizes / rows).sqrt()).clamp(min=1e-12)

    def _centre(self, x: Tensor) -> Tensor:
        """The outputs whose largest is the predicted class, from one pass of `mean_network`."""
        return self.forward(x)

    def _regression_mean(self, x: Tensor) -> Tensor:
        return self.outputs(x, None, 0).mean

    def _finite(self, values: Tensor) -> Tensor:
        """Pass on values computed from the data being fitted, unless they overflowed."""
        if not values.isfinite().all():
            for network in self._networks():
                require_finite_weights(network)
            raise ValueError(
                "The network overflows on these data: remove the extreme rows, scale the inputs "
                "as in training, or use a wider floating-point type."
            )
        return values

    def _accept(self, x: Tensor) -> None:
        """Inspect the network on the first batch, and hold later ones to its shape."""
        shape, known = list(x.shape[1:]), self._input_shape
        if known is None:
            for network in self._networks():
                self._inspect(trace(network, x))
            self._input_shape = shape
            return
        # An image may have another height and width, if the network takes it.
        fixed = 1 if self._networks() else len(known)
        if len(shape) != len(known) or shape[:fixed] != known[:fixed]:
            raise ValueError(
                f"The inputs have shape {tuple(x.shape)}, but the model takes "
                f"({', '.join(map(str, ['rows', *known]))}). Reshape them; one example is x[None]."
            )

    def _inspect(self, traced: Trace) -> None:
        traced.require_repeatable(self._CONTROLS)
        if self.likelihood == "classification":
            traced.require_logits()
        size = traced.outputs.shape[1]
        if self._output_size not in (None, size):
            raise ValueError(
                f"The networks have {self._output_size} and {size} outputs: they must agree."
            )
        self._output_size = size

    def _needs_fit(self) -> bool:
        """A classifier that learns nothing from data can predict at once."""
        return self.likelihood == "regression" or type(self).learn is not BaseMethod.learn

    def _require_ready(self, action: str) -> None:
        if not self._fitted and self._needs_fit():
            raise RuntimeError(f"{type(self).__name__} needs fit(train) before {action}")

    def _networks(self) -> list[nn.Module]:
        return [self.network]

    def _row_shape(self, x: Tensor) -> tuple[int, ...]:
        return tuple(x.shape[1:] if self._input_shape is None else self._input_shape)

    def _outputs_and_residual(
        self, x: Tensor, samples: int | None, seed: int
    ) -> tuple[Outputs, Tensor]:
        self._accept(x)
        return self.outputs(x, samples, seed), torch.zeros(len(x), dtype=torch.float64)
