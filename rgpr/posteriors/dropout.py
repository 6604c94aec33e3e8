"""Monte Carlo dropout (Gal and Ghahramani, 2016)."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from rgpr._network.running import forward
from rgpr._network.tracing import Trace
from rgpr.posteriors.base import BaseMethod
from rgpr.prediction import Samples

_CHANNEL_WISE = (functional.dropout1d, functional.dropout2d, functional.dropout3d)
_NO_DROPOUT = (
    "MCDropout found no dropout with p > 0 in the network's forward pass. "
    "Train the network with dropout, or use another base method."
)


class MCDropout(BaseMethod):
    """The network with its dropout left on; `predict` uses 20 masks unless told otherwise.

    Dropout modules and `torch.nn.functional` calls both count. Everything else, BatchNorm
    included, runs in eval mode, and all rows share each mask.

    Args:
        network: A network trained with dropout.
        likelihood: "classification" or "regression".
    """

    _CONTROLS = "dropout"
    _REMEDY = "its dropout is too strong, or it was trained without it"

    def outputs(self, x: Tensor, samples: int | None, seed: int) -> Samples:
        """One sample per set of masks."""
        with _SharedMasks(torch.Generator().manual_seed(seed)) as masks:
            values = [forward(self.network, x) for _ in range(samples or 20)]
        if not masks.used:
            raise ValueError(_NO_DROPOUT)
        return Samples(torch.stack(values))

    def forward(self, x: Tensor) -> Tensor:
        """The network without dropout, even if it keeps that on in eval mode."""
        with _SharedMasks(None):
            return super().forward(x)

    def _inspect(self, traced: Trace) -> None:
        super()._inspect(traced)
        if not any(step.operation.startswith("dropout") for step in traced.steps):
            raise ValueError(_NO_DROPOUT)


class _SharedMasks(TorchFunctionMode):
    """Turns every dropout call on, with one mask for all rows; or off, without a generator."""

    def __init__(self, generator: torch.Generator | None) -> None:
        super().__init__()
        self.generator, self.used = generator, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not functional.dropout and func not in _CHANNEL_WISE:
            return func(*args, **(kwargs or {}))
        x, p = args[0], kwargs["p"]
        if p == 0 or self.generator is None:
            return x
        self.used = True
        shape = x.shape[1:] if func is functional.dropout else (x.shape[1], *[1] * (x.ndim - 2))
        keep = torch.rand(shape, generator=self.generator) >= p
        return x * (keep / (1 - p) if p < 1 else keep).to(x)
