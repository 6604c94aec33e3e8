"""Synthetic outliers for tuning, made from inliers and within their range, a batch at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from rgpr._core.precision import single
from rgpr._passes.data import nested, padding
from rgpr._passes.data.nested import FIRST, Inputs
from rgpr._passes.taps.plan import Plan
from rgpr._passes.taps.views import View

_SKIPPED_AT_ONCE = 2**20  # random numbers


class Outliers:
    """First `observe` all inliers, then make one outlier for each.

    Images give the paper's Noise set. Other inputs are drawn uniformly within each column's range,
    which breaks every dependence between columns, and texts get random tokens. Masks, lengths and
    padding stay as they are.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan, self._views = plan, {t.name: t.view for t in plan.taps if t.site is None}
        self._ranges: dict[str, tuple[Tensor, Tensor]] = {}
        self._rows = self._pixels = 0

    def observe(self, x: Inputs) -> None:
        """Take in the range of one batch."""
        self._rows += len(x)
        for name, values in self._replaced(x).items():
            view = self._views.get(name, View())
            if values.ndim == 4:
                axes = [axis for axis in range(4) if axis != view.channel]
                self._pixels += values.numel() // values.shape[view.channel or 1]
            else:
                along = values.ndim > 1 and (view.ragged or name in self._plan.indices)
                axes = [0, 2 if view.channel == 1 and values.ndim == 3 else 1][: 1 + along]
            low, high = values.amin(axes, keepdim=True), values.amax(axes, keepdim=True)
            before = self._ranges.get(name, (low, high))
            self._ranges[name] = (
                _joined(low, before[0], torch.amin),
                _joined(high, before[1], torch.amax),
            )

    def like(self, inliers: Iterable[Inputs], seed: int) -> Iterator[Inputs]:
        """The outliers, which are the same however the rows are batched."""
        generator, later = (torch.Generator().manual_seed(seed) for _ in range(2))
        for start in range(0, self._pixels, _SKIPPED_AT_ONCE):  # the permutations come first
            torch.rand(min(_SKIPPED_AT_ONCE, self._pixels - start), generator=later)
        looks, done = torch.rand(2, self._rows, generator=later), 0
        for x in inliers:
            yield self._for_batch(
                x, looks[:, torch.arange(done, done + len(x)) % self._rows], generator
            )
            done += len(x)

    def _for_batch(self, x: Inputs, looks: Tensor, generator: torch.Generator) -> Inputs:
        real, replaced = padding.real_positions(self._plan.padding, x), self._replaced(x)

        def outlier(name: str, old: Tensor) -> Tensor:
            if name not in replaced:
                return old
            new = self._draw(name, replaced[name], looks, generator)
            new = (new if old.is_floating_point() else new.round()).to(old.dtype)
            if real is None or name not in self._plan.indices or old.ndim != 2:
                return new
            return new.where(padding.aligned(real, new, old.shape[1], 0), old.cpu())

        return nested.mapped(x, outlier)

    def _replaced(self, x: Inputs) -> dict[str, Tensor]:
        """The inputs that hold quantities, and the token ids."""
        masks = {rule.name for rule in self._plan.padding}
        return {
            name: single(values.cpu()).nan_to_num(0)
            for name, values in nested.named(x).items()
            if name in (FIRST, *self._views)
            or (values.is_floating_point() and name not in masks and values.isfinite().all())
        }

    def _draw(self, name: str, values: Tensor, looks: Tensor, generator: torch.Generator) -> Tensor:
        low, high = self._ranges[name]
        if values.ndim != 4:
            return low.lerp(high, torch.rand(values.shape, generator=generator, dtype=values.dtype))
        channel = self._views.get(name, View()).channel or 1
        unit = ((values - low) / (high - low).clamp(min=1e-30)).movedim(channel, 1)
        return low.lerp(high, _noise_images(unit, looks, generator).movedim(1, channel))


def _joined(first: Tensor, second: Tensor, extreme: Callable[..., Tensor]) -> Tensor:
    """The extremes of both, and over all of any axis whose length differs between them."""
    if uneven := [axis for axis in range(first.ndim) if first.shape[axis] != second.shape[axis]]:
        first, second = extreme(first, uneven, True), extreme(second, uneven, True)
    return extreme(torch.stack([first, second]), 0)


def _noise_images(images: Tensor, looks: Tensor, generator: torch.Generator) -> Tensor:
    """Permute the pixels, blur with σ ~ U[1, 2.5], then take sigmoid(γ(x − ½)), γ ~ U[5, 30]."""
    n, channels, height, width = images.shape
    order = torch.rand(n, 1, height * width, generator=generator).argsort(dim=2)
    images = images.flatten(2).gather(2, order.expand(-1, channels, -1)).view(images.shape)
    sigma, gain = 1 + 1.5 * looks[0].view(n, 1, 1, 1), 5 + 25 * looks[1].view(n, 1, 1, 1)

    def blur(size: int) -> Tensor:  # (n, 1, size, size), with rows that sum to one
        distance = torch.arange(size)[:, None] - torch.arange(size)
        return functional.softmax(-((distance / sigma) ** 2) / 2, dim=-1).to(images)

    return torch.sigmoid(gain * (blur(height) @ images @ blur(width).mT - 0.5))
