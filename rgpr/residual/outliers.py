"""Synthetic outliers for tuning, made from inliers and within their range, a batch at a time."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from rgpr.intake.data import padding
from rgpr.intake.data.inputs import FIRST, Example, Inputs, named, replaced
from rgpr.intake.taps.activations import View
from rgpr.intake.taps.plan import Plan
from rgpr.precision import CPU

_SKIPPED_AT_ONCE = 2**20  # random numbers


class Outliers:
    """It first observes all inliers, and then makes one outlier for each.

    Images give the paper's Noise set. Other inputs are drawn uniformly within each column's range,
    which breaks every dependence between columns, and texts get random tokens. Masks, lengths and
    padding stay as they are.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._views = {tap.name: tap.view for tap in plan.taps if tap.site is None}
        self._ranges: dict[str, Tensor] = {}  # The least values, and minus the largest.
        self._rows = self._pixels = 0

    def observing(self, examples: Iterable[Example]) -> Iterator[Example]:
        """Pass the examples on, and note their range."""
        for x, y in examples:
            self._rows += len(x)
            for name, values in self._to_replace(x).items():
                axes = self._shared_axes(name, values)
                ends = torch.stack([values.amin(axes, True), -values.amax(axes, True)])
                self._ranges[name] = _least(ends, self._ranges.get(name, ends))
                if values.ndim == 4:
                    self._pixels += values.numel() // ends[0].numel()
            yield x, y

    def like(self, inliers: Iterable[Example], seed: int) -> Iterator[Inputs]:
        """The outliers, which are the same however the rows are batched."""
        generator, later = torch.Generator().manual_seed(seed), torch.Generator().manual_seed(seed)
        for start in range(0, self._pixels, _SKIPPED_AT_ONCE):  # The permutations come first.
            torch.rand(min(_SKIPPED_AT_ONCE, self._pixels - start), generator=later)
        looks, done = torch.rand(2, self._rows, generator=later), 0
        for x, _ in inliers:
            own = looks[:, torch.arange(done, done + len(x)) % self._rows]
            new = {n: self._drawn(n, v, own, generator) for n, v in self._to_replace(x).items()}
            yield self._in_place(x, new)
            done += len(x)

    def _to_replace(self, x: Inputs) -> dict[str, Tensor]:
        """The inputs that hold quantities, and the token ids."""
        masks = {rule.name for rule in self._plan.padding}
        found = {}
        for name, values in named(x).items():
            plain = values.is_floating_point() and name not in masks and values.isfinite().all()
            if plain or name == FIRST or name in self._views:
                values = values.cpu().nan_to_num(0)
                found[name] = values if values.dtype == torch.float64 else values.float()
        return found

    def _shared_axes(self, name: str, values: Tensor) -> list[int]:
        """The axes along which all values have one range."""
        view = self._views.get(name, View())
        if values.ndim == 4:
            return [axis for axis in range(4) if axis != view.channel]
        if values.ndim > 1 and (view.ragged or name in self._plan.indices):
            return [0, 2 if view.channel == 1 and values.ndim == 3 else 1]
        return [0]

    def _drawn(self, name: str, values: Tensor, looks: Tensor, random: torch.Generator) -> Tensor:
        low, high = self._ranges[name][0], -self._ranges[name][1]
        if values.ndim != 4:
            return low.lerp(high, torch.rand(values.shape, generator=random, dtype=values.dtype))
        channel = self._views.get(name, View()).channel or 1
        images = ((values - low) / (high - low).clamp(min=1e-30)).movedim(channel, 1)
        return low.lerp(high, _noise_images(images, looks, random).movedim(1, channel))

    def _in_place(self, x: Inputs, new: dict[str, Tensor]) -> Inputs:
        real = padding.real_positions(self._plan.padding, x)

        def outlier(name: str, old: Tensor) -> Tensor:
            if name not in new:
                return old
            values = (new[name] if old.is_floating_point() else new[name].round()).to(old.dtype)
            if real is None or name not in self._plan.indices or old.ndim != 2:
                return values
            return values.where(padding.aligned(real, CPU, old.shape[1]), old.cpu())

        return replaced(x, outlier)


def _least(first: Tensor, second: Tensor) -> Tensor:
    """Of both, and over all of any axis whose length differs between them."""
    uneven = [axis for axis in range(first.ndim) if first.shape[axis] != second.shape[axis]]
    if uneven:
        first, second = first.amin(uneven, True), second.amin(uneven, True)
    return first.minimum(second)


def _noise_images(images: Tensor, looks: Tensor, generator: torch.Generator) -> Tensor:
    """Permute the pixels, blur with σ ~ U[1, 2.5], then take sigmoid(γ(x − ½)), γ ~ U[5, 30]."""
    n, channels, height, width = images.shape
    order = torch.rand(n, 1, height * width, generator=generator).argsort(dim=2)
    images = images.flatten(2).gather(2, order.expand(-1, channels, -1)).view(images.shape)
    sigma = 1 + 1.5 * looks[0].view(n, 1, 1, 1)
    gain = 5 + 25 * looks[1].view(n, 1, 1, 1)

    def blur(size: int) -> Tensor:  # (n, 1, size, size), with rows that sum to one
        distance = torch.arange(size)[:, None] - torch.arange(size)
        return functional.softmax(-((distance / sigma) ** 2) / 2, dim=-1).to(images)

    return torch.sigmoid(gain * (blur(height) @ images @ blur(width).mT - 0.5))
