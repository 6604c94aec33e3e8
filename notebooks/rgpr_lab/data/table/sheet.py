"""Where the table lies in a CSV or Excel file: its delimiter, header and last row."""

from __future__ import annotations

import csv
import io
import itertools
import re
import statistics
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

import pandas as pd

from rgpr_lab.data.table import encodings
from rgpr_lab.data.table.numbers import GAPS, is_number, tidy

_LIMITS = {"CSV": 500, "Excel": 20}  # MB
_SAVE_AGAIN = "Save it as CSV in UTF-8, or as .xlsx."
_SAMPLE = 2**16  # characters
_CHUNK = 2**18  # cells that pandas holds at once
_TOTAL = re.compile(r"(grand )?(totals?|sum|summe|gesamt|average|mean)\W*", re.IGNORECASE)


class File(NamedTuple):
    """A table's file, which exists and is not too large. An Excel file has no encoding."""

    path: Path
    encoding: str | None

    @classmethod
    def at(cls, path: Path, code_page: str = "") -> File:
        """`code_page` is the encoding to take unless the file is Unicode."""
        if not path.is_file():
            raise FileNotFoundError(f"There is no file {path}: give the path of a CSV file.")
        kind = "Excel" if path.suffix.lower() in (".xlsx", ".xlsm") else "CSV"
        if (size := path.stat().st_size / 1e6) > _LIMITS[kind]:
            remedy = "save it as CSV" if kind == "Excel" else "give a sample of its rows"
            raise ValueError(
                f"{path} has {size:,.0f} MB, and the limit is {_LIMITS[kind]} MB for {kind}: "
                f"{remedy}."
            )
        return cls(path, None if kind == "Excel" else encodings.detected(path, code_page))

    @property
    def remark(self) -> str:
        """What is to be said about its encoding."""
        return encodings.remark(self.encoding) if self.encoding else ""

    @property
    def code_page(self) -> str:
        """Its encoding, unless that is Unicode."""
        return self.encoding if self.encoding and not encodings.is_unicode(self.encoding) else ""


class Sheet:
    """A file whose rows have been counted and found to fit its header.

    Attributes:
        names: Of the columns, in the file's order; "" for one that is blank throughout.
        first: The number of the first row below the header, as a spreadsheet counts.
        notes: Sentences on what was skipped.
    """

    def __init__(self, file: File) -> None:
        self._path, self.notes = file.path, list[str]()
        self._converted = None if file.encoding else self._as_csv()
        self._encoding = file.encoding or "utf-8"
        self._survey()

    def __len__(self) -> int:
        """The number of rows below the header, blank ones included."""
        return self._last - self.first + 1

    def chunks(self, **options: object) -> Iterator[pd.DataFrame]:
        """The rows below the header, indexed by their numbers; `options` go to `read_csv`."""
        with self._open() as stream:
            list(itertools.islice(self._rows(stream), self.first - 1))
            with pd.read_csv(
                stream,
                sep=self.delimiter,
                names=range(self._width),
                index_col=False,
                nrows=len(self),
                chunksize=max(1, _CHUNK // self._width),
                skip_blank_lines=False,
                skipinitialspace=True,
                keep_default_na=False,
                low_memory=False,
                **options,
            ) as reader:
                for chunk in reader:
                    yield chunk.set_axis(chunk.index + self.first)

    def _open(self) -> TextIO:
        stream = self._path.open("rb") if self._converted is None else io.BytesIO(self._converted)
        return io.TextIOWrapper(stream, self._encoding)

    def _rows(self, stream: TextIO) -> Iterator[list[str]]:
        return csv.reader(stream, delimiter=self.delimiter, skipinitialspace=True)

    def _survey(self) -> None:
        with self._open() as stream:
            sample = stream.read(_SAMPLE) + "".join(stream.readline() for _ in range(3))
            if "\0" in sample:
                raise ValueError(f"this is not a text file. {_SAVE_AGAIN}")
            self.delimiter, rows = (
                _split(sample) if self._converted is None else _split(sample, ",")
            )
            header = _header(rows)
            self.first, self.names = header + 2, rows[header]
            if _starts_with_units(rows[header + 1 :]):
                self.notes.append(f"Row {self.first} is skipped as a row of units.")
                self.first += 1
            stream.seek(0)
            self._check(itertools.islice(enumerate(self._rows(stream), 1), self.first - 1, None))
        body = rows[self.first - 1 :]
        for i, name in enumerate(self.names):  # such as the index that pandas writes
            if not name and any(row[i] for row in body if len(row) > i):
                self.names[i] = f"column {i + 1}"

    def _check(self, rows: Iterator[tuple[int, list[str]]]) -> None:
        """Every row must have the header's cells. Notes and totals may follow the last one."""
        size = self._width = len(self.names)
        self._last, below = 0, list[tuple[int, list[str]]]()
        for number, cells in rows:
            if len(cells) > size:
                self._width = max(self._width, len(cells))
                if extra := [i for i in range(size, len(cells)) if cells[i].strip(" \x1a")]:
                    raise ValueError(
                        f"row {number} has a value in column {extra[0] + 1}, which has no name in "
                        "the header. Name or delete that column, or mend the row."
                    )
            if not any(cells) or not "".join(cells).strip(" \t\x1a"):
                continue
            start = cells[0].strip()
            lone = size > 1 and not any(cells[1:]) and not is_number(start)
            if lone or (len(start) < 16 and start[:1].isalpha() and _TOTAL.fullmatch(start)):
                below.append((number, cells))
                continue
            for row, each in (*below, (number, cells)):
                if len(each) < size:
                    raise ValueError(
                        f"row {row} has {len(each)} cell(s), but the header has {size}. Put an "
                        "empty cell where a value is missing, or delete the row. If it is the "
                        "last, the file may be cut short."
                    )
            self._last, below = number, []
        if not self._last:
            raise ValueError("there are no rows below the header.")
        self.notes += [
            f"Row {n} ({c[0][:30]!r}) is skipped as a note or a total." for n, c in below
        ]

    def _as_csv(self) -> bytes:
        import openpyxl

        try:
            book = openpyxl.load_workbook(self._path, read_only=True, data_only=True)
        except (zipfile.BadZipFile, KeyError) as error:
            raise ValueError("this is not a whole Excel file. Save it again.") from error
        try:
            for page in (page for page in book.worksheets if page.sheet_state == "visible"):
                page.reset_dimensions()  # some programs write wrong ones
                text, width = io.StringIO(), 0
                for row in page.iter_rows(values_only=True):
                    width = max(width, len(row))
                    csv.writer(text).writerow([*row, *[None] * (width - len(row))])
                if text.getvalue().strip(',"\r\n'):
                    if len(book.worksheets) > 1:
                        self.notes.append(f"Only the sheet {page.title!r} is read.")
                    return text.getvalue().encode()
        finally:
            book.close()
        return b""


def _split(sample: str, delimiters: str = ",;\t|") -> tuple[str, list[list[str]]]:
    """By the delimiter that gives rows of one length, and then the largest share of numbers."""

    def split(delimiter: str) -> list[list[str]]:
        reader = csv.reader(io.StringIO(sample), delimiter=delimiter, skipinitialspace=True)
        rows = ([tidy(cell) for cell in cells] for cells in itertools.islice(reader, 300))
        return [row[: max((i + 1 for i, c in enumerate(row) if c), default=0)] for row in rows]

    def plausibility(delimiter: str) -> float:
        rows = [row for row in splits[delimiter] if row]
        widths = Counter(len(row) for row in rows if len(row) > 1)
        cells = [cell for row in rows if len(row) > 1 for cell in row if cell]
        regular = (widths.total() + max(widths.values(), default=0)) / max(1, len(rows))
        named = any(len(row) > 1 and not any(map(is_number, row)) for row in rows[:20])
        return regular + named + sum(map(is_number, cells)) / max(1, len(cells))

    splits = {delimiter: split(delimiter) for delimiter in delimiters}
    best = max(splits, key=plausibility)
    return best, splits[best]


def _header(rows: list[list[str]]) -> int:
    """The first row that is about as wide as the data; what stands above it is a title."""
    if sum(map(bool, rows)) < 2:
        raise ValueError("a table needs a header row, and data rows below it.")
    usual = statistics.median_high(len(row) for row in rows if row)
    full = (
        i for i, row in enumerate(rows) if len(row) >= usual and 2 * sum(map(bool, row)) >= usual
    )
    start = next(full, 0)
    body = [row for row in rows[start + 1 :] if row]
    numeric = [
        is_number(name)
        for i, name in enumerate(rows[start])
        if name and any(is_number(row[i]) for row in body[:10] if len(row) > i)
    ]
    if numeric and all(numeric):
        above = [i for i in range(start) if len(rows[i]) > 1]
        if not above:
            raise ValueError(f"row {start + 1} holds numbers: put a row of column names above it.")
        return above[-1]  # a header that is too short, which the rows will show
    return start


def _starts_with_units(body: list[list[str]]) -> bool:
    """Whether the first row has no number, and short words where the next rows have numbers."""
    first, *rest = body[:6] or [[]]
    columns = (i for i, cell in enumerate(first) if cell.lower() not in GAPS and len(cell) < 16)
    above = any(rest and all(len(row) > i and is_number(row[i]) for row in rest) for i in columns)
    return above and not any(map(is_number, first))
