"""The results format that every notebook writes, described in docs/formats.md."""

from __future__ import annotations

import os
from pathlib import Path

import pandas as pd

from rgpr_lab.experiments.files import write_atomically

VERSION = 2
PLAIN = 1  # the version in which every row is whole, and which notebooks write
COLUMNS = {
    "format_version": int,
    "notebook": str,
    "experiment": str,
    "method": str,
    "variant": str,
    "inputs": str,
    "x": float,
    "metric": str,
    "value": float,
    "data": str,
    "network": str,
    "data_fingerprint": str,
    "parameters": str,
    "versions": str,
    "device": str,
    "time": str,
}
_CONTEXT = ["notebook", "data", "network", "data_fingerprint", "parameters", "versions", "device"]
_FORMULA = ("=", "+", "-", "@", "\t", "\r", "'")  # the last, so that `read` can undo the escape


def write(path: Path, frame: pd.DataFrame) -> None:
    """Write a CSV file in which no spreadsheet can take a text for a formula."""
    write_atomically(path, content(frame))


def holds(path: Path, frame: pd.DataFrame) -> bool:
    """Whether the file is just what `write` makes of this table."""
    return path.is_file() and path.read_bytes() == content(frame)


def count(path: Path) -> int:
    """How many lines that are not blank follow the header."""
    return max(0, sum(bool(line.strip(b", \0")) for line in path.read_bytes().splitlines()) - 1)


def content(frame: pd.DataFrame) -> bytes:
    """The bytes that `write` writes."""

    def inert(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA) else cell

    texts = frame.select_dtypes(exclude="number")
    frame = frame.assign(**{name: texts[name].map(inert) for name in texts}).rename(columns=inert)
    return str(frame.to_csv(index=False, lineterminator="\n")).encode()


def write_compact(path: Path, frame: pd.DataFrame) -> None:
    """Write version 2, in which a row leaves out its context if the row above has the same."""
    frame = frame[list(COLUMNS)].assign(format_version=VERSION)
    frame.loc[(frame[_CONTEXT] == frame[_CONTEXT].shift()).all(axis=1), _CONTEXT] = ""
    write(path, frame)


def _expanded(frame: pd.DataFrame) -> pd.DataFrame:
    short = (frame["format_version"] != str(PLAIN)) & (frame[_CONTEXT] == "").all(axis=1)
    if short[:1].any():
        raise ValueError("its first row names no notebook")
    context = frame[_CONTEXT].mask(short).ffill()
    return frame.assign(**context, format_version=str(PLAIN))


def read(path: str | os.PathLike[str]) -> pd.DataFrame:
    """Read a results file of this or an earlier version, as whole rows."""
    try:
        frame = pd.read_csv(path, dtype=str, keep_default_na=False, encoding="utf-8-sig")
        newest = max(map(int, frame["format_version"]), default=VERSION)
        if newest <= VERSION:
            frame = _expanded(frame).apply(lambda column: column.str.removeprefix("'"))
            numbers = {name: frame[name].replace("", "nan").map(float) for name in ("x", "value")}
            return frame.assign(**numbers)[list(COLUMNS)].astype(COLUMNS)
    except (KeyError, ValueError) as error:
        raise ValueError(
            f"{path} is not a results file as a notebook writes it ({error}). If it was saved "
            "again from a spreadsheet, use the original, or run the notebook again."
        ) from error
    raise ValueError(f"{path} has format version {newest}, newer than {VERSION}: upgrade rgpr.")


def among(folder: Path) -> pd.DataFrame | None:
    """The rows of all results files in a folder, whatever other CSV files lie there."""
    paths = sorted(folder.glob("*.csv"))
    found = [read(path) for path in paths if b"format_version" in path.read_bytes()[:20]]
    return pd.concat(found, ignore_index=True) if found else None
