"""What every model shares: batched prediction, all-or-nothing fitting, saving."""

from __future__ import annotations

import copy
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from rgpr import loading as storage
from rgpr._core.arguments import choice, count
from rgpr._core.precision import surely_finite
from rgpr._data import batches
from rgpr._network.running import evaluating, require_finite_weights
from rgpr.prediction import Outputs, Prediction, monte_carlo, probit


class Model(ABC):
    """The interface of base methods and of RGPR."""

    likelihood: str
    # The attributes that `save` stores. Their names are part of the file format.
    _ARGUMENTS: ClassVar[tuple[str, ...]] = ()  # passed to the constructor when loading
    _STATE: ClassVar[tuple[str, ...]] = ()  # set afterwards

    def __repr__(self) -> str:
        """The class and its settings."""
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in self._ARGUMENTS)
        return f"{type(self).__name__}({settings})"

    def predict(
        self,
        x: batches.Data,
        link: str = "probit",
        samples: int | None = None,
        seed: int = 0,
        *,
        batch_size: int = batches.BATCH_SIZE,
    ) -> Prediction:
        """Predict for every row of `x`.

        Args:
            x: Inputs, or any data that `fit` takes.
            link: How class probabilities are made: "probit" integrates the residual in closed
                form, "mc" samples it (Algorithm 1). Regression needs no link.
            samples: How many weight samples, dropout masks or Monte Carlo draws to use. By
                default a sampled base uses its own number, and "mc" on a Gaussian base 100.
            seed: Decides every random number.
            batch_size: The most rows that pass through the network at once.
        """
        choice("link", link, ("probit", "mc"))
        samples = None if samples is None else count("samples", samples)
        seed = count("seed", seed, minimum=0)
        generator = torch.Generator().manual_seed(seed)
        self._require_ready("predict()")
        parts = []
        with evaluating(*self._networks()):
            for batch in batches.inputs(x, batch_size, empty=True):
                # An empty batch takes its shapes from one row of zeros.
                rows = batch if len(batch) else batch.new_zeros(1, *self._row_shape(batch))
                outputs, residual = self._outputs_and_residual(rows, samples, seed)
                columns = [outputs.mean, outputs.variance + residual[:, None], residual]
                if self.likelihood == "classification":
                    columns.append(
                        probit(outputs, residual)
                        if link == "probit"
                        else monte_carlo(outputs, residual, samples, generator)
                    )
                columns = self._with_limits(columns)
                parts.append(columns if len(batch) else [column[:0] for column in columns])
            mean, variance, residual, *probs = map(torch.cat, zip(*parts, strict=True))
            noise = None if self.noise_std is None else self.noise_std.clone()
        return Prediction(mean, variance, residual, probs[0] if probs else None, noise)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted model, without the network, to a safetensors file for `rgpr.load`."""
        self._require_ready("save()")
        storage.save(self, path)

    @abstractmethod
    def to(self, device: str | torch.device) -> Self:
        """Compute on `device` from now on. The model moves a copy of the network, not yours."""

    @property
    @abstractmethod
    def noise_std(self) -> Tensor | None:
        """The observation noise of a regression, (outputs,); None for a classifier."""

    def _with_limits(self, columns: list[Tensor]) -> list[Tensor]:
        """Give rows that overflowed their limit: infinite variance and uniform probabilities."""
        mean, variance, residual, *probs = columns
        joined = torch.cat([mean, variance, *probs], dim=1)
        if surely_finite(joined):
            return columns
        lost = ~joined.isfinite().all(dim=1, keepdim=True)
        for network in self._networks():
            require_finite_weights(network)
        return [
            mean.nan_to_num(0, 0, 0),
            variance.masked_fill(lost, torch.inf),
            residual.nan_to_num(torch.inf, torch.inf),
            *(p.masked_fill(lost, 1 / p.shape[1]) for p in probs),
        ]

    @contextmanager
    def _updating(self) -> Iterator[Self]:
        """Yield a draft, whose attributes become this model's only if the block succeeds."""
        draft = copy.copy(self)
        with evaluating(*self._networks()):
            yield draft
        vars(self).update(vars(draft))

    def _export(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._STATE}

    def _restore(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in self._STATE})

    @abstractmethod
    def _networks(self) -> list[nn.Module]:
        """The user's networks."""

    @abstractmethod
    def _require_ready(self, action: str) -> None: ...

    @abstractmethod
    def _row_shape(self, x: Tensor) -> tuple[int, ...]: ...

    @abstractmethod
    def _outputs_and_residual(
        self, x: Tensor, samples: int | None, seed: int
    ) -> tuple[Outputs, Tensor]: ...
