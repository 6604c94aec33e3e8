"""How the tensor at a tap is laid out, and its summary over positions."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from rgpr._core.precision import working
from rgpr._passes.data import padding


class View(NamedTuple):
    """The axes of a tap's tensor. All that are neither rows nor channels are positions."""

    rows: int = 0
    channel: int | None = 1  # counted once the rows come first; None for a bare waveform
    sequence: bool = False  # whether its positions are tokens or time, of which one is enough
    padded: bool = False  # whether the inputs' padding lies along them
    added: int = 0  # tokens that the network puts before those of its input
    ragged: bool = False  # whether rows differ in length, as texts do, so that no position is fixed
    each: bool = False  # whether every position is kept, for outputs that have positions too
    folded: bool = False  # whether the rows' axis holds several rows of each input in turn


class Activations(NamedTuple):
    """One batch at one tap."""

    values: Tensor  # with the rows first
    view: View
    real: Tensor | None  # (n, positions): False for padding

    @classmethod
    def of(cls, h: Tensor, view: View, real: Tensor | None) -> Activations:
        """Arrange a tensor as the network made it, with the inputs' `padding.real_positions`."""
        if h.is_nested:  # torch's own TransformerEncoder strips the padding for its layers
            h = h.to_padded_tensor(0.0)
        h = working(h.movedim(view.rows, 0) if view.rows else h)
        if real is None or not view.padded:
            return cls(h, view, None)
        length = h.shape[2 if view.channel == 1 else 1]
        return cls(h, view, padding.aligned(real, h, length, view.added))

    @property
    def has_positions(self) -> bool:
        """Whether there is anything to summarise."""
        h, channel = self.values, self.view.channel or 1
        if self.view.each:
            return False
        return self.view.sequence or any(n > 1 for i, n in enumerate(h.shape) if i and i != channel)

    def units(self) -> Tensor:
        """Every value, (n, units)."""
        h = self.values
        return h if h.ndim == 2 else h.reshape(h.shape[0], -1)

    def by_position(self) -> tuple[Tensor, int, Tensor | None]:
        """The values with one axis of positions, that axis, and where they are real."""
        h, channel, real = self.values, self.view.channel, self.real
        if channel is None:
            h, channel = h[:, None], 1
        if channel == h.ndim - 1 and channel > 1:
            return h.flatten(1, -2), 1, None if real is None else real[:, :, None]
        h = h if channel == 1 else h.movedim(channel, 1)
        return h.flatten(2), 2, None if real is None else real[:, None]

    def summary(self) -> Tensor:
        """Each channel's mean and standard deviation over the real positions; else the units."""
        if self.view.each:
            return self.values.movedim(self.view.channel or 1, -1)
        if (self.values.ndim == 2 and not self.view.sequence) or not self.has_positions:
            return self.units()
        h, axis, real = self.by_position()
        if real is None:
            mean = h.mean(dim=axis, keepdim=True)
            spread = torch.linalg.vector_norm(h - mean, dim=axis) / h.shape[axis] ** 0.5
        else:
            count = real.sum(dim=axis, keepdim=True).clamp(min=1).to(h.dtype)
            mean = h.where(real, 0).sum(dim=axis, keepdim=True) / count
            spread = torch.linalg.vector_norm((h - mean).where(real, 0), dim=axis)
            spread = spread / count.squeeze(axis).sqrt()
        return torch.cat([mean.squeeze(axis), spread], dim=1)
