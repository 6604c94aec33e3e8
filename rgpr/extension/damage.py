"""Damaged copies of some held-out rows, on which `rgpr.fit` rehearses being wrong."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

from rgpr.intake.data.inputs import Example, Inputs, Rows, replaced, row_size, shapes_of, split
from rgpr.intake.taps.plan import Plan
from rgpr.likelihoods import Numbers
from rgpr.predictor import Predictor
from rgpr.records import Record, joined, mapped
from rgpr.residual.tunable import Measured

T = TypeVar("T", bound=Rows)
_KINDS = 6  # Each original gives so many copies.
_ORIGINALS = 200
_KEPT = 128, 1024  # The least and the most rows that are kept, before it is known which ones tune.
_NUMBERS = 2**20  # Between those bounds, they hold so many numbers.
_AT_ONCE = 64  # rows


class _Kept(Record):
    x: Inputs
    y: Tensor
    numbers: Tensor  # Of each row among all held-out ones.
    keys: Tensor  # They are random, and the rows with the least are kept.

    def __getitem__(self, rows: Tensor) -> "_Kept":
        chosen: _Kept = mapped(self, lambda tensor: tensor[rows])
        return chosen


class Originals:
    """Keeps a random sample of labelled rows that can be damaged: tables, images and signals.

    A regression's target changes with any damage, and the labels of positions would move with it.
    Texts and other padded inputs have no cells that mean the same in every row.
    """

    def __init__(self, base: Predictor, plan: Plan, seed: int) -> None:
        one_label = base.reader.schema.class_axis is None and not isinstance(
            base.likelihood, Numbers
        )
        taps = [tap for tap in plan.taps if tap.site is None and not tap.view.ragged]
        self._channels = {tap.name: tap.view.channel for tap in taps} if one_label else {}
        self._at_once = 1 if base.reader.schema.one_row else _AT_ONCE
        self._random, self._seed = torch.Generator().manual_seed(seed), seed
        self._kept: _Kept | None = None
        self._done = 0

    def observing(self, examples: Iterable[T]) -> Iterator[T]:
        """Pass the held-out examples on, and keep some of those with the first one's shape."""
        for example in examples:
            self._add(*example)
            yield example

    def only(self, wanted: Tensor) -> None:
        """Forget all but the rows that this mask over the held-out ones selects."""
        if self._kept is not None:
            self._kept = self._kept[wanted[self._kept.numbers]]

    def measured(self, predictor: Predictor) -> Measured | None:
        """The copies, with their originals' targets, unless the network cannot take them."""
        if self._kept is None or len(self._kept.y) < 2:
            return None
        try:
            return Measured.of(predictor, self._copies(self._kept), self._seed)
        except ValueError:  # Its columns may have to agree, as a start and an end do.
            return None

    def _add(self, x: Inputs, y: Tensor | None) -> None:
        numbers = torch.arange(self._done, self._done + len(x))
        self._done += len(x)
        if y is None or not self._channels:
            return
        rows = _Kept(x, y, numbers, torch.rand(len(x), generator=self._random))
        rows = mapped(rows, Tensor.cpu)
        if self._kept is not None:
            if shapes_of(x) != shapes_of(self._kept.x):
                return
            rows = joined([self._kept, rows])
        size = row_size(x)
        self._kept = rows[rows.keys.argsort()[: min(max(_NUMBERS // size, _KEPT[0]), _KEPT[1])]]

    def _copies(self, rows: _Kept) -> Iterator[Example]:
        x, y = rows.x[:_ORIGINALS], rows.y[:_ORIGINALS]
        random = torch.Generator().manual_seed(self._seed)
        for kind in range(_KINDS):
            copies = self._damaged(x, kind, random)
            yield from zip(split(copies, self._at_once), y.split(self._at_once), strict=True)

    def _damaged(self, x: Inputs, kind: int, random: torch.Generator) -> Inputs:
        strengths = torch.rand(len(x), generator=random)

        def damage(name: str, values: Tensor) -> Tensor:
            if name not in self._channels:
                return values
            strength = strengths.view(-1, *[1] * (values.ndim - 1))
            if values.ndim < 4 or not values.is_floating_point():
                return _with_moved_cells(values, strength, random)
            channel = self._channels[name] or 1
            images = values.movedim(channel, 1).float().nan_to_num(0)
            return _spoilt(images, kind, strength, random).movedim(1, channel).to(values.dtype)

        return replaced(x, damage)


def _with_moved_cells(values: Tensor, strength: Tensor, random: torch.Generator) -> Tensor:
    """Up to half of the cells come from other rows. So a category's code is still a code."""
    donors = torch.randint(len(values), values.shape, generator=random)
    moved = torch.rand(values.shape, generator=random) < strength / 2
    return values.gather(0, donors).where(moved, values)


def _spoilt(images: Tensor, kind: int, strength: Tensor, random: torch.Generator) -> Tensor:
    """Images, (n, channels, ...), with one kind of damage, and within the range that they had."""
    axes, width = [0, *range(2, images.ndim)], images.shape[-1]
    others, spread = images.roll(1, dims=0), images.std(dim=axes, keepdim=True)
    signs = torch.randn(2, *strength.shape, generator=random).sign()
    match kind:
        case 0:  # Noise
            found = images + strength * spread * torch.randn(images.shape, generator=random)
        case 1:  # Less contrast
            found = images.lerp(images.mean(dim=axes[1:], keepdim=True), strength)
        case 2:  # Brighter or darker
            found = images + 2 * strength * spread * signs[0]
        case 3:  # A strip of another image
            found = others.where(torch.arange(width) < strength * width / 2, images)
        case 4:  # A blend with another image
            found = images.lerp(others, strength / 2)
        case _:  # A shift, which wraps around
            shifts = (signs * strength * width / 4).long().flatten(1).T.tolist()
            found = torch.stack([x.roll(s, (-2, -1)) for x, s in zip(images, shifts, strict=True)])
    return found.clamp(images.amin(axes, keepdim=True), images.amax(axes, keepdim=True))
