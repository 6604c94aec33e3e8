"""Reading a table of numbers from a CSV file, as people and spreadsheets save it."""

from __future__ import annotations

import codecs
import csv
import io
import math
import os
import re
import unicodedata
from collections import Counter
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rgpr._core.arguments import suggest

Row = tuple[int, list[str]]  # its line in the file, and its cells

# By decimal mark: a number, with or without separators between its thousands.
_NUMBERS = {
    mark: re.compile(
        rf"[+-]?((\d+|[1-9]\d?\d?([{group} ']\d\d\d)+)([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?"
    )
    for mark, group in [(".", ","), (",", ".")]
}


def read(path: str | os.PathLike[str], target: str = "") -> NDArray[np.float64]:
    """The numbers below the header, with the column `target` (by default the last) moved last.

    The encoding, the delimiter and the decimal mark are detected. Title rows and blank rows are
    skipped, and `target` is matched whatever its case and spacing. Nothing else is guessed.
    """
    path = Path(path).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}: give the path of a CSV file.")
    try:
        delimiter, rows = _cells(_decode(path.read_bytes()))
        names, body = _header_and_body(rows)
        column = _find(target, names)
        values = _numbers(names, body, delimiter)
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from error
    return np.column_stack([np.delete(values, column, axis=1), values[:, column]])


def _decode(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16")
    if b"\0" in content:
        raise ValueError("this is not a text file. Export it as CSV.")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")


def _cells(text: str) -> tuple[str, list[Row]]:
    """Split by whichever delimiter gives several columns and the largest share of numbers."""

    def split(delimiter: str) -> list[Row]:
        stream = io.StringIO(text.rstrip("\x1a"), newline="")
        reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True)
        rows = ((reader.line_num, [_tidy(cell) for cell in cells]) for cells in reader)
        return [(line, cells) for line, cells in rows if any(cells)]

    def plausibility(delimiter: str) -> float:
        cells = [cell for _, row in splits[delimiter] if len(row) > 1 for cell in row if cell]
        several = sum(len(row) > 1 for _, row in splits[delimiter]) / max(1, len(splits[delimiter]))
        return several + sum(map(_is_number, cells)) / max(1, len(cells))

    splits = {delimiter: split(delimiter) for delimiter in ",;\t|"}
    best = max(splits, key=plausibility)
    return best, splits[best]


def _tidy(cell: str) -> str:
    """Without odd spaces or a typographic minus."""
    return " ".join(cell.replace("−", "-").replace("\u200b", "").split())


def _is_number(cell: str) -> bool:
    return any(pattern.fullmatch(cell) for pattern in _NUMBERS.values())


def _header_and_body(rows: list[Row]) -> tuple[list[str], list[Row]]:
    """The header is the first row about as full as the data; what stands above is a title."""
    filled = [sum(map(bool, cells)) for _, cells in rows]
    usual = max(Counter(filled).items(), key=lambda item: item[::-1], default=(0, 0))[0]
    if usual < 2 or len(rows) < 2:
        raise ValueError(
            "a table needs a header row, data rows, and two or more columns separated by commas, "
            "semicolons or tabs."
        )
    start = next(i for i, size in enumerate(filled) if size >= usual)
    if all(_is_number(cell) for cell in rows[start][1] if cell):
        if start == 0:
            raise ValueError(f"row {rows[0][0]} holds numbers: put a row of column names above it.")
        start -= 1  # a header with a gap, which is reported below
    width = max(len(cells) for _, cells in rows[start:])
    (_, names), *body = ((line, c + [""] * (width - len(c))) for line, c in rows[start:])
    if not body:
        raise ValueError("there are no rows below the header.")
    for i in (i for i in range(width) if not names[i]):
        if line := next((line for line, cells in body if cells[i]), None):
            raise ValueError(
                f"row {line} has a value in column {i + 1}, which has no name in row "
                f"{rows[start][0]}. Name or delete that column, or mend the row."
            )
    named = [i for i in range(width) if names[i]]
    return [names[i] for i in named], [(line, [c[i] for i in named]) for line, c in body]


def _find(target: str, names: list[str]) -> int:
    def key(name: str) -> str:
        return unicodedata.normalize("NFKC", _tidy(name)).casefold().replace("_", " ")

    matches = [i for i, name in enumerate(names) if key(name) == key(target)] if target else [-1]
    if not matches:
        raise ValueError(f"there is no column {target!r}. {suggest(target, names)}")
    if len(matches) > 1:
        raise ValueError(f"{len(matches)} columns are called {target!r}: rename all but one.")
    return matches[0]


def _numbers(names: list[str], body: list[Row], delimiter: str) -> NDArray[np.float64]:
    """Read all cells with the one decimal mark that fits them all."""
    cells = [
        (line, name, cell) for line, row in body for name, cell in zip(names, row, strict=True)
    ]

    def place(index: int) -> str:
        line, name, cell = cells[index]
        return f"row {line}, column {name!r} " + (f"holds {cell!r}" if cell else "is empty")

    readings = {mark: np.array([_number(cell, mark) for *_, cell in cells]) for mark in _NUMBERS}
    point, comma = (np.isfinite(values) for values in readings.values())
    if not (point | comma).all():
        raise ValueError(
            f"{place(np.argmin(point | comma).item())}. Every cell must be a number: fill it in or "
            "encode it, or delete its row or column."
        )
    if not point.all() and not comma.all():
        raise ValueError(
            f"{place(np.argmin(comma).item())} but {place(np.argmin(point).item())}: "
            "use one decimal mark throughout."
        )
    differ = readings["."] != readings[","]
    plain = delimiter == "," and not any("," in cell for *_, cell in cells)
    if point.all() and comma.all() and differ.any() and not plain:
        raise ValueError(
            f"{place(np.argmax(differ).item())}, which could be decimals or thousands. Save the "
            "file with commas between columns, decimal points, and no thousands separators."
        )
    return readings["." if point.all() else ","].reshape(len(body), -1)


def _number(cell: str, mark: str) -> float:
    if not _NUMBERS[mark].fullmatch(cell):
        return math.nan
    return float(re.sub(rf"[^\deE+{mark}-]", "", cell).replace(mark, "."))
