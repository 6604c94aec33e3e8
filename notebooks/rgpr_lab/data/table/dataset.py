"""A user's table as a regression problem, and a second file as rows to predict."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from rgpr_lab.data import dealing
from rgpr_lab.data.datasets import Splits, held_out_sizes
from rgpr_lab.data.table.cells import Cells, Table, reading
from rgpr_lab.data.table.columns import Matrix, role

T = TypeVar("T")
_WILD = 10.0  # times as far from the median as all other values of its column
_MOST_WILD = 256  # cells of a column
_FAMILIAR = 10  # rows of a category, from which on the network has learnt what it means
_CLASSES = 10  # a target with at most this many values, all whole, may be class numbers


class NewRows(NamedTuple):
    """Rows to predict."""

    inputs: Tensor
    labels: pd.DataFrame  # each row's number in its file, and its ids
    notes: list[str]  # on each row
    unknown: Tensor  # like `inputs`: True for those of an empty cell, or of a new or rare category
    categories: list[slice]  # the inputs of each column that has categories
    remark: str  # on the file's encoding


class OwnTable:
    """Encodes each column for a network, and says how.

    Args:
        path: A CSV or Excel file with a header row.
        target: The column to predict; by default the last.
        code_page: The encoding of a CSV file that is not Unicode; by default it is detected.

    Attributes:
        values: (rows, inputs + 1), with the target last.
        target: Its name, as the file spells it.
        warnings: Sentences on what the user should check.
    """

    def __init__(self, path: str | os.PathLike[str], target: str = "", code_page: str = "") -> None:
        with reading(path, code_page) as file:
            table = Table(file)
            goal = table.find(target) if target else table.columns[-1]
            known, self._notes = _usable_rows(goal), table.notes
            others = [table.find(cells.name) for cells in table.columns if cells is not goal]
            self._roles = {cells.name: role(cells) for cells in others}
            used = [
                (cells, encode) for cells in others if (encode := self._roles[cells.name].encode)
            ]
            numeric = [cells for cells, _ in used if cells.words is None]
            if not known.all():
                self._notes.append(f"{(~known).sum():,} row(s) without a target are left out.")
            for cells in (*numeric, goal):
                if (far := _is_wild(cells.numbers) & known).any():
                    self._notes.append(
                        f"{far.sum():,} row(s) are left out, since {cells.place(far)}, which is "
                        "far from all other values."
                    )
                    known &= ~far
            self._ranges = {cells.name: _range(cells.numbers[known]) for cells in numeric}
            del others, numeric, table.columns
            if not used:
                raise ValueError(
                    "a table needs two or more columns, separated by commas, semicolons or tabs: "
                    f"the target {goal.name!r}, and one that is neither empty nor an id."
                )
            # Each column is freed once it is encoded, so that the table is never held twice.
            parts = [encode(cells)[known] for cells, encode in _popped(used)]
            parts.append(goal.numbers[known, None])
            self.values = np.empty((known.sum(), sum(part.shape[1] for part in parts)), order="F")
            end = 0
            for part in _popped(parts):
                self.values[:, end : (end := end + part.shape[1])] = part
        self.target, self._mark = goal.name, table.mark
        self.title = f"the file {file.path.name}"
        self._code_page = code_page or file.code_page
        self._remark = file.remark
        self._centre, self._scale = np.array([*map(_standardiser, self.values.T)]).T
        self._chosen = "" if target else ", since it is the last column"
        levels = pd.unique(self.values[:, -1])
        self.warnings = [
            f"{goal.name!r} has only {len(levels)} values, all whole numbers. If they stand for "
            "classes, a regression is the wrong tool: use a classifier."
        ] * (len(levels) <= _CLASSES and not (levels % 1).any())

    def __str__(self) -> str:
        """What was done with each column."""
        done = {self.target: f"the target{self._chosen}"}
        done |= {name: each.description for name, each in self._roles.items()}
        width = min(24, max(map(len, done)))
        lines = [f"  {name:<{width}}  {text}" for name, text in done.items()]
        warnings = [f"Warning: {text}" for text in self.warnings]
        return "\n".join(filter(None, [*lines, self._remark, *self._notes, *warnings]))

    def split(self, seed: int) -> Splits:
        """Standardized rows to train, to validate and to test. Alike rows stay together."""
        checksums = pd.util.hash_pandas_object(pd.DataFrame(self.values, copy=False), index=False)
        ranks = dealing.ranks(checksums, 0, seed)
        sizes = held_out_sizes(int(ranks.max()) + 1, f"distinct usable rows in {self.title}")
        sides = dealing.sides(ranks, *sizes)
        train, validation, test = (sides == side for side in range(3))
        standard = (self._standardized(self.values[part]) for part in (train, validation, test))
        return Splits("table", self.title, *((part[:, :-1], part[:, -1]) for part in standard))

    def in_units(self, standardized: Tensor) -> Tensor:
        """Targets or predictions of them, back in the file's own unit."""
        return standardized.double() * float(self._scale[-1]) + float(self._centre[-1])

    def new_rows(self, path: str | os.PathLike[str]) -> NewRows:
        """Encode another file alike. Its columns may come in any order, and lack the target."""
        ids = [name for name, each in self._roles.items() if each.is_id]
        with reading(path, self._code_page) as file:
            table = Table(file, self._mark, ids)
            used = {name: table.find(name) for name, each in self._roles.items() if each.encode}
            parts = [self._roles[name].encode(cells) for name, cells in used.items()]  # type: ignore[misc]
        inputs = self._standardized(np.hstack(parts))
        labels = pd.DataFrame({"row": table.rows})
        for cells in table.columns:
            if cells.name in ids:
                labels.insert(labels.shape[1], cells.name, cells.texts(), allow_duplicates=True)
        notes = np.full(len(labels), "", object)
        unknown, categories, end = torch.zeros_like(inputs, dtype=torch.bool), [], 0
        for (name, cells), part in zip(used.items(), parts, strict=True):
            span = slice(end, end + part.shape[1])
            end = span.stop
            notes += self._notes_on(name, cells)
            unknown[:, span] = torch.tensor(self._known_from(name, cells) < _FAMILIAR)[:, None]
            if self._roles[name].counts is not None:
                categories.append(span)
        texts = [note.strip() for note in notes]
        return NewRows(inputs, labels, texts, unknown, categories, file.remark)

    def _known_from(self, name: str, cells: Cells) -> NDArray[np.int64]:
        """From how many rows the network knows each cell's value. It knows no empty number."""
        counts = self._roles[name].counts
        if counts is None:
            return np.where(cells.is_gap, 0, len(self.values))
        return np.array([counts.get(text.casefold(), 0) for text in cells.texts()])

    def _notes_on(self, name: str, cells: Cells) -> NDArray[np.object_]:
        notes = np.full(len(cells.rows), "", object)
        low, high = self._ranges.get(name, (-np.inf, np.inf))
        margin = (high - low) / 2
        far = (cells.numbers < low - margin) | (cells.numbers > high + margin)
        notes[far] = f"{name} is far outside the training range of {low:.10g} to {high:.10g}. "
        new = self._known_from(name, cells) == 0
        notes[new & cells.is_gap] = f"{name} is empty. "
        notes[new & ~cells.is_gap] = f"This {name} is not in the training rows. "
        return notes

    def _standardized(self, values: Matrix) -> Tensor:
        size = values.shape[1]
        return torch.from_numpy((values - self._centre[:size]) / self._scale[:size]).float()


def _standardiser(column: Matrix) -> tuple[float, float]:
    """Its centre and its scale. A mark of 0 or 1 stays as it is, or a rare one would be huge."""
    if ((column == 0) | (column == 1)).all():
        return 0.0, 1.0
    return float(column.mean()), float(column.std()) if np.ptp(column) else 1.0


def _is_wild(numbers: Matrix) -> NDArray[np.bool_]:
    """Which cells hold what must be a typing error, or a code such as -9999.

    They are a few that stand beyond a gap, where a long tail would thin out gradually.
    """
    deviations = np.nan_to_num(np.abs(numbers - np.nanmedian(numbers)))
    few = min(len(numbers) // 10, 2 + len(numbers) // 100, _MOST_WILD)
    largest = np.sort(deviations)[-few - 1 :]
    below_a_gap = (largest[1:] > _WILD * largest[:-1]) & (largest[:-1] > 0)
    return np.asarray(deviations > largest[:-1][below_a_gap].min(initial=np.inf))


def _range(numbers: Matrix) -> tuple[float, float]:
    return float(np.fmin.reduce(numbers)), float(np.fmax.reduce(numbers))


def _popped(items: list[T]) -> Iterator[T]:
    while items:
        yield items.pop(0)


def _usable_rows(goal: Cells) -> NDArray[np.bool_]:
    if goal.has_word.sum() > 0.5 * (~goal.is_gap).sum():
        raise ValueError(
            f"the target must be a number, but {goal.place(goal.has_word)}. Name another column "
            "with the parameter target; for classes, use a classifier."
        )
    goal.require_numbers()
    known = ~goal.is_gap
    if len(pd.unique(goal.numbers[known])) < 2:
        raise ValueError(f"it needs a target that varies, and {goal.name!r} does not.")
    return known
