"""Reading a table's cells, each of which is a number, a word or a gap."""

from __future__ import annotations

import csv
import math
import os
import unicodedata
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from rgpr_lab.data.table.numbers import GAPS, MARKS, amount, is_number, is_price, tidy
from rgpr_lab.data.table.sheet import File, Sheet
from rgpr_lab.experiments.checks import suggest

_SAMPLED = 500  # cells of a column and chunk, in which the decimal mark is looked for


@dataclass(frozen=True)
class Cells:
    """One column."""

    name: str
    rows: NDArray[np.int64]  # as a spreadsheet counts them
    numbers: NDArray[np.float64]  # NaN where there is none
    words: pd.Categorical | None  # the other cells, if any
    units: dict[str, int]  # written beside its numbers, each with its first row

    @property
    def has_word(self) -> NDArray[np.bool_]:
        """For each row."""
        return np.zeros(len(self.rows), bool) if self.words is None else self.words.codes >= 0

    @property
    def is_gap(self) -> NDArray[np.bool_]:
        """For each row."""
        return np.isnan(self.numbers) & ~self.has_word

    def texts(self) -> pd.Categorical:
        """Every cell as a word, numbers too; "" for a gap."""
        codes, values = pd.factorize(self.numbers)
        names = [*(f"{value:.15g}" for value in values), ""]
        codes = np.where(codes < 0, len(values), codes)
        if self.words is not None:
            codes = np.where(self.has_word, self.words.codes + np.int64(len(names)), codes)
            names += list(self.words.categories)
        merged, distinct = pd.factorize(np.array(names, object))
        return pd.Categorical.from_codes(merged[codes], distinct).remove_unused_categories()

    def place(self, where: NDArray[np.bool_]) -> str:
        """The first of these cells, for a message."""
        index = where.argmax()
        cell = (
            self.texts()[index]
            if self.words is None or not self.has_word[index]
            else self.words[index]
        )
        return f"row {self.rows[index]}, column {self.name!r} " + (
            f"holds {cell!r}" if cell else "is empty"
        )

    def require_numbers(self) -> None:
        """Refuse a word, or a second unit, among the numbers."""
        if self.words is not None:
            raise ValueError(
                f"{self.place(self.has_word)}, where a number belongs. Correct it, or leave the "
                "cell empty."
            )
        if len(self.units) > 1:
            (first, _), (second, row), *_ = self.units.items()
            raise ValueError(
                f"row {row}, column {self.name!r} is in {second or 'no unit'}, but the rows above "
                f"are in {first or 'no unit'}: use one unit throughout."
            )


class Table:
    """The columns of a CSV or Excel file, without its blank rows.

    Args:
        file: The file.
        mark: The decimal mark to assume if the file itself leaves that open.
        verbatim: Columns whose numbers are to stay words, as in "007".
    """

    def __init__(self, file: File, mark: str | None = None, verbatim: Collection[str] = ()) -> None:
        sheet = Sheet(file)
        self.notes, self.mark = sheet.notes, _decimal_mark(sheet, mark)
        kept = {i for i, name in enumerate(sheet.names) if _key(name) in map(_key, verbatim)}
        named = [i for i, name in enumerate(sheet.names) if name]
        numbers = {i: np.empty(len(sheet)) for i in named}
        words = {i: _Words(len(sheet)) for i in named}
        units: dict[int, dict[str, int]] = {i: {} for i in named}
        filled = np.zeros(len(sheet), bool)
        for chunk in sheet.chunks(
            dtype=dict.fromkeys(kept, object), decimal=self.mark, na_values=[""]
        ):
            span = slice(chunk.index[0] - sheet.first, chunk.index[-1] - sheet.first + 1)
            for i in named:
                numbers[i][span], texts = _read(
                    chunk[i], None if i in kept else self.mark, units[i]
                )
                filled[span] |= ~np.isnan(numbers[i][span])
                if texts is not None:
                    filled[span] |= words[i].add(span, texts)
        self.rows = np.flatnonzero(filled) + sheet.first
        self.columns = [
            Cells(
                sheet.names[i], self.rows, numbers.pop(i)[filled], words.pop(i).of(filled), units[i]
            )
            for i in named
        ]

    def find(self, name: str) -> Cells:
        """The column of that name, whatever its case and spacing."""
        matches = [cells for cells in self.columns if _key(cells.name) == _key(name)]
        if not matches:
            names = [cells.name for cells in self.columns]
            raise ValueError(f"there is no column {name!r}. {suggest(name, names)}")
        if len(matches) > 1:
            raise ValueError(f"{len(matches)} columns are called {name!r}: rename all but one.")
        return matches[0]


@contextmanager
def reading(path: str | os.PathLike[str], code_page: str = "") -> Iterator[File]:
    """A block whose errors name the file and its encoding. See `File.at`."""
    file = File.at(Path(path).expanduser(), code_page)

    def error_of(cause: object) -> ValueError:
        return ValueError(f"{file.path}: {cause} {file.remark}".strip())

    try:
        yield file
    except (csv.Error, pd.errors.ParserError) as error:
        raise error_of(f"a quotation mark is never closed ({error}).") from error
    except UnicodeDecodeError as error:
        raise error_of("this is no text in one encoding. Save it as CSV in UTF-8.") from error
    except ValueError as error:
        raise error_of(error) from error


def _key(name: str) -> str:
    return unicodedata.normalize("NFKC", tidy(name)).casefold().replace("_", " ")


def _decimal_mark(sheet: Sheet, usual: str | None) -> str:
    """The mark that the first telling cells use, among the columns that are mostly numbers."""
    only: dict[str, str] = {}  # by mark: a cell that fits no other
    either = ""  # a cell that both marks read, but as different numbers
    for chunk in sheet.chunks(dtype=object):
        commas = False
        for i, name in enumerate(sheet.names):
            cells = chunk[i].dropna().drop_duplicates().head(_SAMPLED).map(tidy)
            cells = cells[~cells.map(str.lower).isin(GAPS)]
            numbers = [(row, cell) for row, cell in cells.items() if is_number(cell)]
            for row, cell in numbers if len(numbers) >= 0.8 * len(cells) else ():
                point, comma = (amount(cell, mark)[0] for mark in MARKS)
                if sheet.delimiter == "," and is_price(cell) and not math.isnan(point):
                    comma = point  # where "$248,200" is written like that, it has no decimals
                place, commas = f"row {row}, column {name!r} holds {cell!r}", commas or "," in cell
                if math.isnan(point) or math.isnan(comma):
                    only.setdefault("," if math.isnan(point) else ".", place)
                elif point != comma:
                    either = either or place
        if len(only) == 2:
            raise ValueError(f"{only['.']} but {only[',']}: use one decimal mark throughout.")
        if only or (sheet.delimiter == "," and not commas):
            return next(iter(only), ".")
    if either and usual is None:
        raise ValueError(
            f"{either}, which could be decimals or thousands. Save the file with commas between "
            "columns, decimal points, and no thousands separators."
        )
    return usual or "."


def _read(
    column: pd.Series, mark: str | None, units: dict[str, int]
) -> tuple[NDArray[np.float64], pd.Series | None]:
    """One chunk's numbers and words. New units are added to `units`, with their first rows."""
    if column.dtype.kind in "iuf" and not np.isinf(column).any():  # pandas has read them
        if (first := column.first_valid_index()) is not None:
            units.setdefault("", first)
        return column.to_numpy(float), None
    codes, distinct = pd.factorize(column)
    texts = [*(tidy(str(cell)) for cell in distinct.tolist()), ""]  # a gap has the code -1
    read = [amount(text, mark) if mark else (math.nan, "") for text in texts]
    numbers = np.array([number for number, _ in read])
    for code in np.flatnonzero(~np.isnan(numbers)):
        if read[code][1] not in units:
            units[read[code][1]] = column.index[np.argmax(codes == code)]
    is_word = np.isnan(numbers) & np.array([text.lower() not in GAPS for text in texts])
    return numbers[codes], pd.Series(texts, dtype=object).where(is_word).iloc[codes]


class _Words:
    """A column's words, each kept once."""

    def __init__(self, rows: int) -> None:
        self._codes, self._known = np.zeros(rows, np.int32), dict[str, int]()  # 0: no word

    def add(self, span: slice, texts: pd.Series) -> NDArray[np.bool_]:
        """Tell which of these rows have one."""
        codes, distinct = pd.factorize(texts)
        numbered = [self._known.setdefault(word, len(self._known) + 1) for word in distinct]
        self._codes[span] = np.array([*numbered, 0])[codes]
        return self._codes[span] > 0

    def of(self, rows: NDArray[np.bool_]) -> pd.Categorical | None:
        words, self._known = pd.Index([*self._known], dtype=object), {}
        return pd.Categorical.from_codes(self._codes[rows] - 1, words) if len(words) else None
