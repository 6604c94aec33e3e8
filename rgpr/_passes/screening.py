"""Keeping a few training rows from deciding the statistics, and from showing through them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rgpr._core import rare, wild
from rgpr._passes.data import nested
from rgpr._passes.data.nested import Inputs
from rgpr._passes.data.seen import Seen, checksums
from rgpr._passes.taps.reading import TapReader

_COPIES = 4  # of one row that count
_FIRST_ROWS = 128  # that show the centre and the spread of each column
_VARYING = 8  # of those rows must differ from a column's centre for it to have a spread
_GAP = 10.0
_MOST_WAITING = 2**24  # numbers, in rows that may turn out to be nearly alone


class Batch(NamedTuple):
    """Training rows, with what the screens look at."""

    x: Inputs
    y: Tensor
    keys: Tensor  # (n,): each row's checksum
    columns: Tensor  # (n, d): a table's own columns, or the summary of any other input

    @classmethod
    def at_taps(cls, x: Inputs, y: Tensor, reader: TapReader) -> Batch:
        """With the columns that RGPR reads. Token ids have no size, and so give none."""
        summaries = [h.summary().cpu().double() for _, h in reader.inputs(x)]
        return cls(x, y, checksums(x), _joined(summaries, len(x)))

    @classmethod
    def of_tables(cls, x: Inputs, y: Tensor) -> Batch:
        """With the columns of those inputs that are tables."""
        matrices = [each for each in nested.named(x).values() if each.ndim == 2]
        tables = [each.cpu().double() for each in matrices if each.is_floating_point()]
        return cls(x, y, checksums(x), _joined(tables, len(x)).nan_to_num(0))

    def rows(self, mask: Tensor) -> Batch:
        """Those that the mask selects."""
        if mask.all():
            return self
        return Batch(self.x[mask], self.y[mask], self.keys[mask], self.columns[mask])

    def copied(self) -> Batch:
        """To keep, since a generator may fill the same tensors again."""
        return self._replace(x=nested.cloned(self.x), y=self.y.clone())


def screened(batches: Iterable[Batch], seen: Seen) -> Iterator[Batch]:
    """Without many copies of one input, wild inputs and lonely ones, in a single pass.

    A form that is always sent with its preset values would shrink every covariance, and a row of
    -9999 would move the fence out of reach. All rows are counted in `seen`.
    """
    return without_lonely(_without_wild(_without_copies(batches, seen)))


def screened_inputs(inputs: Iterable[Inputs], reader: TapReader, seen: Seen) -> Iterator[Inputs]:
    """The same for inputs without targets."""
    batches = (Batch.at_taps(x, torch.zeros(len(x)), reader) for x in inputs)
    return (batch.x for batch in screened(batches, seen))


def without_lonely(batches: Iterator[Batch]) -> Iterator[Batch]:
    """Without the rows that are nearly alone in having another value than a column's usual one.

    A covariance would give such a row away, as the only one of a category. It waits until the end,
    since later rows may join it. If most rows are like that, the data are sparse, and all count.
    """
    first = _first(batches)
    width = first[0].columns.shape[1]

    def columns(batch: Batch) -> Tensor:  # a padded input has another width in each batch
        return functional.pad(batch.columns, (0, width - batch.columns.shape[1]))

    def lonely(batch: Batch) -> Tensor:
        return (columns(batch) != usual)[:, support.rare].any(dim=1)

    usual = torch.cat([columns(batch) for batch in first]).median(dim=0).values
    support = rare.Support(width)
    for batch in first:
        support.add(columns(batch) != usual, batch.keys)
    waiting: list[Batch] = []
    rows = waiting_rows = 0
    for batch in chain(_popped(first), batches):
        support.add(columns(batch) != usual, batch.keys)
        waits = lonely(batch) & (waiting_rows * width < _MOST_WAITING)
        rows += len(waits)
        if waits.any():
            waiting.append(batch.rows(waits).copied())
            waiting_rows += int(waits.sum())
        yield from _some(batch, ~waits)
    left_out = sum(int(lonely(batch).sum()) for batch in waiting)
    sparse = rows - left_out < max(left_out, rare.FEWEST)
    for batch in waiting:
        yield from _some(batch, ~lonely(batch) | sparse)


def _without_copies(batches: Iterable[Batch], seen: Seen) -> Iterator[Batch]:
    for batch in batches:
        yield from _some(batch, seen.note(batch.keys) <= _COPIES)


def _without_wild(batches: Iterator[Batch]) -> Iterator[Batch]:
    """A row beyond a gap waits, until later rows fill that gap or it turns out to be wild."""
    first = _first(batches)
    values = torch.cat([batch.columns for batch in first])
    centre = values.median(dim=0).values
    deviations = (values - centre).abs()
    spread = deviations.where(deviations > 0, torch.nan).nanmedian(dim=0).values
    spread = spread.where((deviations > 0).sum(dim=0) >= _VARYING, torch.inf)
    waiting: list[tuple[Batch, Tensor]] = []  # each with its rows' distances
    edge, rows, labels = 1.0, 0, Counter[int]()

    def distances(batch: Batch) -> Tensor:
        """Each row's largest deviation in any column, in units of that column's usual one."""
        each = ((batch.columns - centre) / spread).abs()
        return functional.pad(each, (0, 1), value=1.0).amax(dim=1)

    def released(most: int) -> Iterator[Batch]:
        nonlocal waiting, edge
        ordered = torch.cat([own for _, own in waiting]).sort().values.tolist()
        for place, distance in enumerate(ordered):
            if distance > _GAP * edge and len(ordered) - place <= most:
                break
            edge = max(edge, distance)
        earlier, waiting = waiting, []
        for batch, own in earlier:
            far = own > edge
            if far.any():
                waiting.append((batch.rows(far).copied(), own[far]))
            for near in _some(batch, ~far):
                labels.update(_labels(near.y))
                yield near

    for batch in chain(_popped(first), batches):
        rows += len(batch.y)
        waiting.append((batch, distances(batch)))
        yield from released(wild.MOST)
    if waiting:
        yield from released(wild.few(rows))
    # A rare class may lie far from all the others. Its rows are then what that class looks like.
    held = Counter(label for batch, _ in waiting for label in _labels(batch.y))
    classes = torch.tensor([label for label in held if held[label] > labels[label]])
    for batch, _ in waiting if len(classes) else ():
        yield from _some(batch, torch.isin(batch.y, classes))


def _first(batches: Iterator[Batch]) -> list[Batch]:
    taken, rows = [], 0
    for batch in batches:
        taken.append(batch.copied())
        rows += len(batch.y)
        if rows >= _FIRST_ROWS:
            break
    return taken


def _popped(batches: list[Batch]) -> Iterator[Batch]:
    """Each is freed once it has been used."""
    while batches:
        yield batches.pop(0)


def _some(batch: Batch, mask: Tensor) -> list[Batch]:
    return [batch.rows(mask)] if mask.any() else []


def _joined(matrices: list[Tensor], rows: int) -> Tensor:
    return torch.cat([torch.empty(rows, 0, dtype=torch.float64), *matrices], dim=1)


def _labels(y: Tensor) -> list[int]:
    return y.tolist() if y.ndim == 1 and not y.is_floating_point() else []
