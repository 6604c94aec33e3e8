"""Keeping a few rows from deciding where the training data lie."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from rgpr._core import wild
from rgpr._passes.data import nested
from rgpr._passes.data.nested import Inputs
from rgpr._passes.data.seen import Seen
from rgpr._passes.taps.plan import Plan
from rgpr._passes.taps.reading import TapReader

Examples = Iterator[tuple[Inputs, Tensor]]
_COPIES = 4  # of one row that count
_FIRST_ROWS = 128  # that show the centre and the spread of each column
_VARYING = 8  # of those rows must differ from a column's centre for it to have a spread
_GAP = 10.0


class _Batch(NamedTuple):
    x: Inputs
    y: Tensor
    distances: Tensor  # (n,)

    def rows(self, mask: Tensor) -> _Batch:
        return self if mask.all() else _Batch(self.x[mask], self.y[mask], self.distances[mask])


def screened(examples: Iterable[tuple[Inputs, Tensor]], plan: Plan, seen: Seen) -> Examples:
    """The examples without wild inputs and many copies of one input, in a single pass.

    A row of -9999 would move the fence out of reach, and a form that is always sent with its preset
    values would shrink every covariance. All rows are counted in `seen`.
    """
    distinct = _without_copies(examples, seen)
    if all(tap.site for tap in plan.taps):  # token ids have no size
        return distinct
    return _without_wild(_measured(distinct, TapReader(plan)))


def screened_inputs(inputs: Iterable[Inputs], plan: Plan, seen: Seen) -> Iterator[Inputs]:
    """The same for inputs without targets."""
    return (x for x, _ in screened(((x, torch.zeros(len(x))) for x in inputs), plan, seen))


def _without_copies(examples: Iterable[tuple[Inputs, Tensor]], seen: Seen) -> Examples:
    for x, y in examples:
        counted = seen.note(x) <= _COPIES
        if counted.any():
            yield (x, y) if counted.all() else (x[counted], y[counted])


def _measured(examples: Examples, reader: TapReader) -> Iterator[_Batch]:
    """With each row's largest deviation in any column, in units of that column's usual one."""

    def columns(x: Inputs) -> Tensor:
        return torch.cat([h.summary().cpu().double() for _, h in reader.inputs(x)], dim=1)

    first = nested.first_rows(examples, _FIRST_ROWS)
    values = torch.cat([columns(x) for x, _ in first])
    centre = values.median(dim=0).values
    deviations = (values - centre).abs()
    spread = deviations.where(deviations > 0, torch.nan).nanmedian(dim=0).values
    spread = spread.where((deviations > 0).sum(dim=0) >= _VARYING, torch.inf)
    for x, y in chain((first.pop(0) for _ in range(len(first))), examples):
        yield _Batch(x, y, ((columns(x) - centre) / spread).abs().amax(dim=1).clamp(min=1))


def _without_wild(batches: Iterator[_Batch]) -> Examples:
    """A row beyond a gap waits, until later rows fill that gap or it turns out to be wild."""
    waiting: list[_Batch] = []
    edge, rows, labels = 1.0, 0, Counter[int]()

    def released(most: int) -> Examples:
        nonlocal waiting, edge
        distances = torch.cat([batch.distances for batch in waiting]).sort().values.tolist()
        for place, distance in enumerate(distances):
            if distance > _GAP * edge and len(distances) - place <= most:
                break
            edge = max(edge, distance)
        for batch in waiting:
            if (near := batch.distances <= edge).any():
                x, y, _ = batch.rows(near)
                labels.update(_labels(y))
                yield x, y
        far = (batch.rows(mask) for batch in waiting if (mask := batch.distances > edge).any())
        waiting = [_Batch(nested.cloned(x), y.clone(), distances) for x, y, distances in far]

    for batch in batches:
        rows += len(batch.y)
        waiting.append(batch)
        yield from released(wild.MOST)
    if waiting:
        yield from released(wild.few(rows))
    # A rare class may lie far from all the others. Its rows are then what that class looks like.
    held = Counter(label for batch in waiting for label in _labels(batch.y))
    rare = torch.tensor([label for label in held if held[label] > labels[label]])
    for batch in waiting:
        if len(rare) and (own := torch.isin(batch.y, rare)).any():
            yield batch.rows(own)[:2]


def _labels(y: Tensor) -> list[int]:
    return y.tolist() if y.ndim == 1 and not y.is_floating_point() else []
