"""Monte Carlo dropout (Gal and Ghahramani, 2016)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rgpr._passes.data import nested
from rgpr._passes.data.nested import Inputs, Nested
from rgpr._passes.network.copies import sharing
from rgpr._passes.network.masks import Masking
from rgpr._passes.network.running import forward
from rgpr._passes.network.tracing import trace
from rgpr.likelihoods.outputs import Samples
from rgpr.posteriors.base import BaseMethod
from rgpr.posteriors.witnesses import Witnesses


class _Rows(NamedTuple):
    """Where the rows lie in a tensor that is dropped from."""

    axis: int | None = 0  # None for a tensor without rows, such as a weight
    order: str = "outer"  # if the axis is shared with heads or time: "outer", "inner" or "packed"


class MCDropout(BaseMethod):
    """The network with its dropout left on; `predict` uses 20 masks unless told otherwise.

    Dropout modules and `torch.nn.functional` calls count, and so does the dropout inside recurrent
    layers and attention. Everything else, BatchNorm included, runs in eval mode, and all rows share
    each mask.

    Args:
        network: A network trained with dropout.
        likelihood: "classification", "regression" or "multilabel".

    Examples:
        >>> rgpr.MCDropout(network).predict(x, samples=50).variance.min().item() > 0
        True
    """

    thread_safe = True
    _CONTROLS = "dropout"
    _STATE = (*BaseMethod._STATE, "_masks_by_position")
    _masks_by_position = True  # whether token ids get masks that padding cannot change
    _woken: list[str] | None = None  # modules that give their dropout rate in train mode alone
    _layout: tuple[object, list[_Rows]] = None, []  # of each dropout, for the latest input shapes

    def outputs(self, x: Inputs, samples: int | None, seed: int) -> Samples:
        """One sample per set of masks."""
        network, generator = self._network_for(x), torch.Generator().manual_seed(seed)
        key, layout = self._layout
        if key != (shapes := [t.shape[1:] for t in nested.named(x).values()]):
            layout = _find_rows(network, x, (1, 1) if self._schema.one_row else (2, 3))
            self._layout = shapes, layout
        if not layout:
            raise ValueError(
                "MCDropout found no dropout with p > 0 in the network's forward pass. "
                "Train the network with dropout, or use another base method."
            )
        paddable = isinstance(x, Nested) or (self._masks_by_position and not x.is_floating_point())
        draw = _uniform_by_position if paddable else _uniform

        def sample() -> Tensor:
            places = iter(layout)

            def mask(h: Tensor, p: float, by_channel: bool) -> Tensor:
                axis, order = next(places, _Rows())
                shape = [*h.shape[:2], *[1] * (h.ndim - 2)] if by_channel else list(h.shape)
                if axis is not None:
                    shape[axis] = 1 if order == "packed" else max(1, shape[axis] // len(x))
                keep = draw(shape, generator) >= p
                if axis is None or shape[axis] == 1:
                    return keep
                if order == "inner":
                    return keep.repeat_interleave(len(x), dim=axis)
                return torch.cat([keep] * len(x), dim=axis)

            with Masking(mask):
                return forward(network, x)

        return Samples(torch.stack([sample() for _ in range(samples or 20)]))

    def forward(self, x: Inputs) -> Tensor:
        """The network without dropout, even if it keeps that on in eval mode."""
        with Masking(lambda *_: None):
            return super().forward(x)

    def _conclude(self, witnesses: Witnesses) -> None:
        super()._conclude(witnesses)
        remedy = "Train the network with this dropout or a weaker one, or use another base method."
        self._require_as_good(self.forward, remedy)

    def _network_for(self, x: Inputs) -> nn.Module:
        """Attention modules pass a rate of zero in eval mode, so in a copy they get train mode."""
        if self._woken is None:
            with Masking(lambda *_: None):
                traced = trace(self.network, x)
            owners = (traced.holders(i)[:1] for i, step in enumerate(traced.steps) if step.idle)
            names = sorted({run.site.module for runs in owners for run in runs})
            with Masking(lambda *_: None):  # unless train mode changes more than the rate
                rows = nested.repeated(x, len(traced.outputs))
                woken = forward(_training(self.network, names), rows)
            close = woken.shape == traced.outputs.shape and woken.allclose(
                traced.outputs, 0.02, 1e-3
            )
            self._woken = names if close else []
        return _training(self.network, self._woken)


def _training(network: nn.Module, names: list[str]) -> nn.Module:
    twin = sharing(network) if names else network
    for name in names:
        twin.get_submodule(name).training = True
    return twin


def _find_rows(network: nn.Module, x: Inputs, sizes: tuple[int, int]) -> list[_Rows]:
    """Run so many copies of one row, and see along which axis each dropout's input grows."""
    seen: list[list[Tensor]] = [[], []]
    for copies, tensors in zip(sizes, seen, strict=True):
        with Masking(lambda h, *_, kept=tensors: kept.append(h.clone())) as masking:
            forward(network, nested.repeated(x[:1], copies))
    layout = []
    for two, three in zip(*seen, strict=False):
        axis = next((i for i in range(two.ndim) if two.shape[i] != three.shape[i]), None)
        if axis is None or two.shape[axis] == 2:
            layout.append(_Rows(axis))
            continue
        halves, pairs = two.unflatten(axis, (2, -1)), two.unflatten(axis, (-1, 2))
        outer = halves.diff(dim=axis).abs().sum() <= pairs.diff(dim=axis + 1).abs().sum()
        packed = masking.packs and two.ndim == 2
        layout.append(_Rows(axis, "packed" if packed else "outer" if outer else "inner"))
    return layout


def _uniform(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    return torch.rand(*shape, generator=generator)


def _uniform_by_position(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    """Uniform numbers that are a hash of their indices, so that padding at the end changes none."""
    bits, *steps = torch.randint(2**62, (len(shape) + 1,), generator=generator)
    for size, step in zip(shape, steps, strict=True):
        bits = bits[..., None] + torch.arange(size) * step
    for factor in (0x5851F42D4C957F2D, 0x2545F4914F6CDD1D):
        bits = (bits ^ ((bits >> 32) & 0xFFFFFFFF)) * factor
    return torch.div((bits >> 40) & 0xFFFFFF, 2**24)
