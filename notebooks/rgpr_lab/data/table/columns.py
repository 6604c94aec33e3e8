"""What a column holds, and how it becomes inputs of a network."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.tseries.api import guess_datetime_format
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import OneHotEncoder

from rgpr_lab.data.table.cells import Cells

Matrix = NDArray[np.float64]
_ID = re.compile(
    r"(?i:(.*[\W_])?(id|uuid|key|index|no|nr|number|row|#)\.?)|.*[a-z]I[dD]|column \d+"
)
_TIME = re.compile(r"(?i)t|x|(.*[\W_])?(time|step|hour|day|week|month|year|age)s?")
_DATE = re.compile(r"\d+([-/.])\w+\1\d+|\d{4}-\d\d$|(\d+\.? )?[A-Za-z]{3,9}\.? (\d+,? )?\d{4}")
_MOSTLY = 0.8  # of the cells: the rest are then mistakes
_CATEGORIES = 20  # that get an input of their own


class Role(NamedTuple):
    """What is done with a column: in words, and as a function, unless it is left out."""

    description: str
    encode: Callable[[Cells], Matrix] | None = None
    is_id: bool = False
    counts: dict[str, int] | None = None  # of its categories


def role(cells: Cells) -> Role:
    """Choose by the column's cells and its name."""
    filled, worded = (~cells.is_gap).sum(), cells.has_word.sum()
    if not filled:
        return Role("left out: it is empty")
    if _is_id(cells):
        return Role("left out: it identifies the rows", is_id=True)
    if not worded or (worded <= (1 - _MOSTLY) * filled and not _has_coded_answers(cells)):
        return _numbers(cells)
    assert cells.words is not None
    dated = np.append([bool(_DATE.match(word)) for word in cells.words.categories], False)
    if dated[cells.words.codes].sum() >= _MOSTLY * filled:
        return _dates(cells)
    distinct = pd.Series(cells.numbers).nunique() + len(cells.words.categories)
    if distinct > max(_CATEGORIES, filled / 2):
        return Role("left out: most rows have a text of their own", is_id=distinct == filled)
    return _categories(_folded(cells).value_counts())


def _is_id(cells: Cells) -> bool:
    numbers = cells.numbers
    if _ID.fullmatch(cells.name) and not (numbers % 1 > 0).any():
        words = 0 if cells.words is None else len(cells.words.categories)
        return bool(pd.Series(numbers).nunique() + words == len(numbers))
    counts = numbers[0] in (0, 1) and bool((np.diff(numbers) == 1).all())
    return counts and not _TIME.fullmatch(cells.name)


def _has_coded_answers(cells: Cells) -> bool:
    """As in 1, 2, 3, "4+": a few values, and each word more than once."""
    assert cells.words is not None
    few = len(pd.unique(cells.numbers)) + len(cells.words.categories) <= _CATEGORIES
    return few and bool(cells.words.value_counts().min() > 1)


def _filling(values: Matrix, gaps: int) -> tuple[Callable[[Matrix], Matrix], str]:
    """The median stands in for a gap, and one more input says where it does."""
    imputer = SimpleImputer(strategy="median").fit(values)

    def fill(new: Matrix) -> Matrix:
        filled: Matrix = imputer.transform(new)
        return np.column_stack([filled, np.isnan(new[:, 0])]) if gaps else filled

    return fill, f"; {gaps:,} empty cell(s) get the median, and are marked" if gaps else ""


def _numbers(cells: Cells) -> Role:
    cells.require_numbers()
    fill, gaps = _filling(cells.numbers[:, None], cells.is_gap.sum())
    (unit,) = cells.units

    def encode(new: Cells) -> Matrix:
        new.require_numbers()
        if set(new.units) - {unit}:
            raise ValueError(f"column {new.name!r} must be in {unit or 'no unit'}, as in training.")
        return fill(new.numbers[:, None])

    return Role(f"a number{f' in {unit}' if unit else ''}{gaps}", encode)


def _folded(cells: Cells) -> pd.Series:
    return pd.Series(cells.texts()).map(str.casefold).astype(object)


def _categories(counts: pd.Series) -> Role:
    common = [*counts.index[:_CATEGORIES]]
    encoder = OneHotEncoder(
        categories=[common], dtype=bool, handle_unknown="ignore", sparse_output=False
    )
    encoder.fit([[name] for name in common])
    shown = ", ".join(name or "(empty)" for name in common[:4]) + ", …" * (len(common) > 4)
    rare = f"; only the {_CATEGORIES} commonest get one" if len(counts) > len(common) else ""
    return Role(
        f"{len(counts)} categories ({shown}), each an input of 0 or 1{rare}",
        lambda new: encoder.transform(_folded(new).to_numpy()[:, None]),
        counts=counts.to_dict(),
    )


def _dates(cells: Cells) -> Role:
    form = _date_form(cells)
    days = _days(cells, form)
    timed, seasonal = bool(np.nanmax(days % 1)), bool(np.nanmax(days) - np.nanmin(days) > 365)

    def inputs(days: Matrix) -> Matrix:
        turns = [2 * np.pi * days / period for period in [365.25] * seasonal + [1] * timed]
        return np.column_stack([days, *(f(turn) for turn in turns for f in (np.sin, np.cos))])

    fill, gaps = _filling(inputs(days), cells.is_gap.sum())
    extras = ", the season" * seasonal + ", the time of day" * timed
    example = pd.Timestamp(np.nanmin(days), unit="D").strftime("%d %B %Y")
    return Role(
        f"dates from {example}: the day{extras}{gaps}", lambda new: fill(inputs(_days(new, form)))
    )


def _parsed(words: pd.Index, form: str) -> Matrix:
    """Days since 1970; NaN where a word has neither that form nor the ISO one."""
    forms = dict.fromkeys([form, re.split(r"[ T]%[HI]", form)[0]])  # midnight may be left out
    found = np.full(len(words), np.nan)
    for each in (*forms, "ISO8601"):
        times = pd.to_datetime(words[np.isnan(found)], format=each, errors="coerce", utc=True)
        found[np.isnan(found)] = (times - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)
    return found


def _date_form(cells: Cells) -> str:
    assert cells.words is not None
    words = cells.words.categories
    with warnings.catch_warnings(action="ignore"):  # that it could not put the day first
        guesses = [guess_datetime_format(w, first) for w in words[:20] for first in (True, False)]
    forms = [form for form in guesses if form and not re.match(r"%Y.%d|%m\.", form)]
    forms += ["%d.%m.%y", "%d/%m/%y", "%m/%d/%y", "%d-%b-%y"]
    readings = {form: _parsed(words, form) for form in dict.fromkeys(forms)}
    best: str = min(readings, key=lambda form: np.isnan(readings[form]).sum())
    for other in readings.values():
        differ = other != readings[best]
        if differ.any() and not np.isnan(other).any() and not np.isnan(readings[best]).any():
            raise ValueError(
                f"{cells.place(np.append(differ, False)[cells.words.codes])}, which could have "
                "the day or the month first. Write the dates as in 2024-01-31."
            )
    return best


def _days(cells: Cells, form: str) -> Matrix:
    days = np.full(len(cells.rows), np.nan)
    if cells.words is not None:
        days = np.append(_parsed(cells.words.categories, form), np.nan)[cells.words.codes]
    if (wrong := np.isnan(days) & ~cells.is_gap).any():
        raise ValueError(
            f"{cells.place(wrong)}, which is not a date like the others. Correct it, or leave the "
            "cell empty."
        )
    return days
