"""How the tensor at a tap is laid out, and its summary over positions."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from rgpr.intake.data import padding
from rgpr.precision import Place
from rgpr.records import storable


@storable
class View(NamedTuple):
    """The axes of a tap's tensor. All that are neither rows nor channels are positions."""

    rows: int = 0
    channel: int | None = 1  # It is counted once the rows come first. A bare waveform has none.
    sequence: bool = False  # Its positions are tokens or time, of which one is enough.
    padded: bool = False  # The inputs' padding lies along them.
    added: int = 0  # The network puts so many tokens before those of its input.
    ragged: bool = False  # Rows differ in length, as texts do, so that no position is fixed.
    by_position: bool = False  # Every position is kept, for outputs that have positions too.
    choices: bool = False  # The rows' axis holds several rows of each input in turn.


class Activations(NamedTuple):
    """One batch at one tap."""

    values: Tensor  # With the rows first.
    view: View
    real: Tensor | None  # It is False for padding, (n, positions).
    has_positions: bool  # There is something to summarise.

    @classmethod
    def of(
        cls, h: Tensor, view: View, real: Tensor | None, place: Place, rows: int
    ) -> "Activations":
        """Arrange a tensor as the network made it, with the inputs' `padding.real_positions`."""
        if h.is_nested:  # torch's own TransformerEncoder strips the padding for its layers.
            h = h.to_padded_tensor(0.0)
        if view.choices:
            h = h.reshape(rows, -1, h.shape[-1])
        if view.rows:
            h = h.movedim(view.rows, 0)
        h = place(h) if h.is_floating_point() else h.to(place.device, place.dtype)
        if real is not None and view.padded:
            length = h.shape[2 if view.channel == 1 else 1]
            real = padding.aligned(real, h.device, length, view.added)
        channel = view.channel or 1
        positions = math.prod(h.shape[1:channel]) * math.prod(h.shape[channel + 1 :])
        spatial = view.sequence or positions > 1
        return cls(h, view, real if view.padded else None, spatial and not view.by_position)

    def units(self) -> Tensor:
        """Every value, (n, units)."""
        h = self.values
        return h if h.ndim == 2 else h.reshape(h.shape[0], -1)

    def along_one_axis(self) -> tuple[Tensor, int, Tensor | None]:
        """The values with one axis of positions, that axis, and where they are real."""
        h, channel, real = self.values, self.view.channel, self.real
        if channel is None:
            h, channel = h[:, None], 1
        if channel == h.ndim - 1 and channel > 1:
            return h.flatten(1, -2), 1, None if real is None else real[:, :, None]
        return h.movedim(channel, 1).flatten(2), 2, None if real is None else real[:, None]

    def summary(self) -> Tensor:
        """A new tensor: each channel's mean and deviation over the real positions, or the units."""
        if self.view.by_position:
            return self.values.movedim(self.view.channel or 1, -1).clone()
        if not self.has_positions:
            return self.units().clone()
        h, axis, real = self.along_one_axis()
        if real is None:
            mean = h.mean(dim=axis, keepdim=True)
            spread = torch.linalg.vector_norm(h - mean, dim=axis) / h.shape[axis] ** 0.5
        else:
            count = real.sum(dim=axis, keepdim=True).clamp(min=1).to(h.dtype)
            mean = h.where(real, 0).sum(dim=axis, keepdim=True) / count
            spread = torch.linalg.vector_norm((h - mean).where(real, 0), dim=axis)
            spread = spread / count.squeeze(axis).sqrt()
        return torch.cat([mean.squeeze(axis), spread], dim=1)
