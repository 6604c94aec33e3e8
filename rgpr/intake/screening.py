"""Keeping a few training rows from deciding the statistics, and from showing through them."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from rgpr.intake.data.inputs import Inputs, named
from rgpr.intake.data.repeats import TrainingRows, checksums
from rgpr.intake.taps.plan import Plan
from rgpr.precision import CPU, EXACT, Place
from rgpr.records import Record, mapped
from rgpr.sums import rare, wild

_COPIES = 4  # So many copies of one row count.
_FIRST_ROWS = 128  # They show the centre and the spread of each column.
_VARYING = 8  # So many of those must differ from a column's centre for it to have a spread.
_GAP = 10.0
_MOST_WAITING = 2**24  # numbers, in rows that may turn out to be nearly alone


class Candidates(Record):
    """A batch of training rows, with what the screens look at."""

    x: Inputs
    y: Tensor | None
    keys: Tensor  # Each row's checksum, (n,).
    columns: Tensor  # A table's own columns, or the summary of any other input: (n, d).

    @classmethod
    def at_taps(cls, x: Inputs, y: Tensor | None, plan: Plan) -> Self:
        """With the columns that RGPR reads. Token ids have no size, and so give none."""
        exact = any(tensor.dtype == torch.float64 for tensor in named(x).values())
        place = EXACT if exact else Place(torch.float32, CPU)
        summaries = [h.summary() for _, h in plan.at_inputs(x, place)]
        return cls(x, y, checksums(x), _side_by_side(summaries, len(x)))

    @classmethod
    def of_tables(cls, x: Inputs, y: Tensor) -> Self:
        """With the columns of those inputs that are tables."""
        tables = [t for t in named(x).values() if t.ndim == 2 and t.is_floating_point()]
        return cls(x, y, checksums(x), _side_by_side(tables, len(x)).nan_to_num(0))

    def chosen(self, mask: Tensor) -> list[Self]:
        """The rows that the mask selects, as one batch or none. Fewer than all are a copy."""
        if mask.all():
            return [self]
        return [mapped(self, lambda tensor: tensor[mask])] if mask.any() else []

    def labels(self) -> list[int]:
        """Each row's class, if it has one."""
        return [] if self.y is None or self.y.ndim > 1 else self.y.tolist()


def screened(batches: Iterable[Candidates], rows: TrainingRows) -> Iterator[Candidates]:
    """Without many copies of one input, wild inputs and lonely ones, in a single pass.

    A form that is always sent with its preset values would shrink every covariance, and a row of
    -9999 would move the fence out of reach. All rows are counted in `rows`.
    """
    few_copies = (each for b in batches for each in b.chosen(rows.count(b.keys) <= _COPIES))
    return without_lonely(_without_wild(few_copies))


def without_lonely(batches: Iterator[Candidates]) -> Iterator[Candidates]:
    """Without the rows that are nearly alone in having another value than a column's usual one.

    A covariance would give such a row away, as the only one of a category. It waits until the end,
    since later rows may join it. If most rows are like that, the data are sparse, and all count.
    """
    first = _first(batches)
    width = first[0].columns.shape[1]

    def columns(batch: Candidates) -> Tensor:  # A padded input has another width in each batch.
        return functional.pad(batch.columns, (0, width - batch.columns.shape[1]))

    def lonely(batch: Candidates) -> Tensor:
        return (columns(batch) != usual)[:, support.rare].any(dim=1)

    usual = torch.cat([columns(batch) for batch in first]).median(dim=0).values
    support = rare.Support(width)
    for batch in first:
        support.add(columns(batch) != usual, batch.keys)
    waiting: list[Candidates] = []
    rows = waiting_rows = 0
    for batch in chain(_emptying(first), batches):
        support.add(columns(batch) != usual, batch.keys)
        waits = lonely(batch) & (waiting_rows * width < _MOST_WAITING)
        rows += len(waits)
        waiting_rows += int(waits.sum())
        waiting += mapped(batch.chosen(waits), Tensor.clone)
        yield from batch.chosen(~waits)
    left_out = sum(int(lonely(batch).sum()) for batch in waiting)
    sparse = rows - left_out < max(left_out, rare.FEWEST)
    for batch in waiting:
        yield from batch.chosen(~lonely(batch) | sparse)


def _without_wild(batches: Iterator[Candidates]) -> Iterator[Candidates]:
    """A row beyond a gap waits, until later rows fill that gap or it turns out to be wild."""
    first = _first(batches)
    room = _WaitingRoom(torch.cat([batch.columns for batch in first]))
    rows = 0
    for batch in chain(_emptying(first), batches):
        rows += len(batch.keys)
        room.add(batch)
        yield from room.released(wild.MOST)
    yield from room.released(wild.few(rows))
    # A rare class may lie far from all the others. Its rows are then what that class looks like.
    held = Counter(label for batch, _ in room.waiting for label in batch.labels())
    classes = [label for label in held if held[label] > room.labels[label]]
    for batch, _ in room.waiting:
        if classes and batch.y is not None:
            yield from batch.chosen(torch.isin(batch.y, torch.tensor(classes)))


class _WaitingRoom:
    """A row's distance is its largest deviation in any column, in units of the usual one there."""

    def __init__(self, first: Tensor) -> None:
        self._centre = first.median(dim=0).values
        deviations = (first - self._centre).abs()
        spread = deviations.where(deviations > 0, torch.nan).nanmedian(dim=0).values
        self._spread = spread.where((deviations > 0).sum(dim=0) >= _VARYING, torch.inf)
        self._edge = 1.0  # The farthest ordinary row has this distance.
        self.waiting: list[tuple[Candidates, Tensor]] = []
        self.labels = Counter[int]()  # Of the rows that it has released.

    def add(self, batch: Candidates) -> None:
        each = ((batch.columns - self._centre) / self._spread).abs()
        self.waiting.append((batch, functional.pad(each, (0, 1), value=1.0).amax(dim=1)))

    def released(self, most_wild: int) -> Iterator[Candidates]:
        edge = torch.tensor([self._edge], dtype=torch.float64)
        distances = torch.cat([edge, *(each for _, each in self.waiting)])
        near = distances <= _GAP * self._edge
        self._edge, ordered = distances[near].max().item(), sorted(distances[~near].tolist())
        for place, distance in enumerate(ordered):
            if distance > _GAP * self._edge and len(ordered) - place <= most_wild:
                break
            self._edge = max(self._edge, distance)
        earlier, self.waiting = self.waiting, []
        for batch, distances in earlier:
            far = distances > self._edge
            for each in mapped(batch.chosen(far), Tensor.clone):
                self.waiting.append((each, distances[far]))
            for each in batch.chosen(~far):
                self.labels.update(each.labels())
                yield each


def _first(batches: Iterator[Candidates]) -> list[Candidates]:
    """These are copied, since a generator may fill the same tensors again."""
    taken: list[Candidates] = []
    for batch in batches:
        taken.append(mapped(batch, Tensor.clone))
        if sum(len(each.keys) for each in taken) >= _FIRST_ROWS:
            break
    return taken


def _emptying(batches: list[Candidates]) -> Iterator[Candidates]:
    """Each is freed once it has been used."""
    while batches:
        yield batches.pop(0)


def _side_by_side(matrices: list[Tensor], rows: int) -> Tensor:
    return torch.cat([EXACT(each) for each in [torch.empty(rows, 0), *matrices]], dim=1)
