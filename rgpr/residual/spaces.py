"""What the kernel sees at a tap: raw, standardized or whitened activations.

A space works in two steps, because whitening needs the predicted class, which comes last:
`summarise` runs on the activations inside the forward pass, and `kernel` afterwards.
"""

from __future__ import annotations

import torch
from torch import Tensor

from rgpr._core.precision import Constants, double, eigen, single, widening
from rgpr._network.running import TapError

_VARIANCE_FLOOR = 0.01  # times the tap's mean variance
_RIDGE = 0.001  # times the mean eigenvalue, at least
_DIMENSIONS_PER_EXAMPLE = 0.1  # the most effective dimensions that whitening may keep
_OWN_CENTRE = 8  # examples that a class needs for a centre of its own
_WHITENED_LIMIT = 8192  # features


class Raw:
    """The activations as they are."""

    def __init__(self, tap: str, constants: Constants | None = None) -> None:
        self.tap, self.constants = tap, constants or Constants()

    def units(self, h: Tensor) -> Tensor:
        """What `observe` needs of the activations, (n, features), safe from in-place layers."""
        return h.new_empty(len(h), 0)

    def observe(self, units: Tensor, predicted: Tensor, classes: int) -> None:
        """Take in one batch of the training data."""

    def finish(self) -> None:
        """Turn what was observed into `constants`."""

    def summarise(self, h: Tensor) -> Tensor:
        """What `kernel` needs of the activations."""
        return widening(lambda rows: _diagonal(rows.abs()), h.reshape(len(h), -1))

    def kernel(self, summary: Tensor, predicted: Tensor) -> Tensor:
        """k(h, h) at σ² = 1: (n,) in float64 on the CPU."""
        return summary.cpu()


class Standardized(Raw):
    """(h − mean) / √(variance + 0.01·the tap's mean variance), for each unit."""

    _rows = 0

    def units(self, h: Tensor) -> Tensor:  # noqa: D102
        return h.reshape(len(h), -1).clone()

    def observe(self, units: Tensor, predicted: Tensor, classes: int) -> None:  # noqa: D102
        units = double(units)
        if self._rows == 0:  # sums are taken about one example, so a large offset costs no digits
            self._origin = units[0].clone()
            self._sums = units.new_zeros(2, units.shape[1])
        _require_size(self.tap, units, len(self._origin))
        units = units - self._origin
        self._sums[0] += units.sum(dim=0)
        self._sums[1] += units.square_().sum(dim=0)
        self._rows += len(units)

    def finish(self) -> None:  # noqa: D102
        mean, square = self._sums / self._rows
        variance = (square - mean.square()).clamp(min=0)
        floor = _VARIANCE_FLOOR * variance.mean().item() or 1.0
        scale = (variance + floor).rsqrt()
        self.constants = Constants({"scale": scale, "shift": -scale * (self._origin + mean)})

    def summarise(self, h: Tensor) -> Tensor:  # noqa: D102
        def diagonal(rows: Tensor) -> Tensor:
            shift, scale = self.constants.like("shift", rows), self.constants.like("scale", rows)
            return _diagonal(torch.addcmul(shift, rows, scale).abs_())

        units = h.reshape(len(h), -1)
        _require_size(self.tap, units, len(self.constants["scale"]))
        return widening(diagonal, units)


class Whitened(Raw):
    """This project's extension: channel statistics, whitened within the predicted class.

    The features are each channel's spatial mean and standard deviation, or a flat layer's units.
    """

    _counts: Tensor | None = None

    def units(self, h: Tensor) -> Tensor:  # noqa: D102
        if h.ndim < 3 or h[0, 0].numel() == 1:
            return single(h.reshape(len(h), -1)).clone()
        # A mean or a deviation is no larger than the values, so it fits their type again.
        return widening(_channel_statistics, h.flatten(2)).to(single(h[:0]))

    summarise = units

    def observe(self, units: Tensor, predicted: Tensor, classes: int) -> None:  # noqa: D102
        units, size = double(units), units.shape[1]
        if self._counts is None:
            if size > _WHITENED_LIMIT:
                raise ValueError(
                    f"The tap {self.tap!r} has {size:,} features, and whitening is limited to "
                    f"{_WHITENED_LIMIT:,}: leave it out of layers, or use taps='standardized'."
                )
            self._origin, self._counts = units[0].clone(), units.new_zeros(classes)
            self._sums, self._scatter = units.new_zeros(classes, size), units.new_zeros(size, size)
        _require_size(self.tap, units, len(self._origin))
        units, predicted = units - self._origin, predicted.to(units.device)
        self._counts.index_add_(0, predicted, torch.ones_like(units[:, 0]))
        self._sums.index_add_(0, predicted, units)
        self._scatter.addmm_(units.T, units)

    def finish(self) -> None:  # noqa: D102
        assert self._counts is not None
        counts, sums = self._counts.cpu()[:, None], self._sums.cpu()
        rows, own = counts.sum().item(), counts >= _OWN_CENTRE
        centres = torch.where(own, sums / counts, sums.sum(dim=0) / rows)
        cross = centres.T @ sums
        scatter = self._scatter.cpu() - cross - cross.T + centres.T @ (counts * centres)
        values, vectors = eigen(scatter / rows)
        # The symmetric root, since the kernel is not invariant to rotations and this one is unique.
        root = (vectors * (values + _ridge(values, rows)).rsqrt()) @ vectors.T
        self.constants = Constants({"centres": centres + self._origin.cpu(), "whitening": root})

    def kernel(self, summary: Tensor, predicted: Tensor) -> Tensor:  # noqa: D102
        def diagonal(rows: Tensor) -> Tensor:
            return _diagonal(self.constants.multiply(rows, "whitening").abs_())

        centres = self.constants.like("centres", summary)
        _require_size(self.tap, summary, centres.shape[1])
        centred = summary - centres[predicted.to(summary.device)]
        return widening(diagonal, centred).cpu()


SPACES = {"raw": Raw, "standardized": Standardized, "whitened": Whitened}


def _ridge(eigenvalues: Tensor, rows: float) -> float:
    """The least shrinkage that leaves Σ λ/(λ + ridge) at most a tenth of the examples.

    With that sum at a share s of the examples, held-out inliers have about 1/(1 − s) times the
    squared whitened distance of the fitted ones.
    """
    ridge = _RIDGE * eigenvalues.mean().item() or 1.0
    while (eigenvalues / (eigenvalues + ridge)).sum() > _DIMENSIONS_PER_EXAMPLE * rows:
        ridge *= 1.05
    return ridge


def _diagonal(magnitudes: Tensor) -> Tensor:
    """`kernels.dscs_diagonal` for absolute values, which it overwrites to save a temporary."""
    return magnitudes.pow_(3).sum(dim=1).div_(3 * magnitudes.shape[1])


def _channel_statistics(h: Tensor) -> Tensor:
    mean = h.mean(dim=2, keepdim=True)
    spread = torch.linalg.vector_norm(h - mean, dim=2) / h.shape[2] ** 0.5
    return torch.cat([mean[..., 0], spread], dim=1)


def _require_size(tap: str, units: Tensor, size: int) -> None:
    if units.shape[1] != size:
        raise TapError(
            f"The tap {tap!r} has {units.shape[1]:,} values per row, but was fitted with {size:,}. "
            "Pass inputs of the fitted shape; taps='whitened' also takes images of other sizes."
        )
