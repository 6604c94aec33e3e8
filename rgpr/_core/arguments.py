"""Checks of arguments, with errors that say what would have been valid, and warnings."""

from __future__ import annotations

import difflib
import math
import numbers
import sys
import warnings
from collections.abc import Collection
from typing import Any

from torch import Tensor


def suggest(name: object, valid: Collection[str]) -> str:
    """A sentence with the valid name nearest to `name`, and all of them if they are few."""
    nearest = difflib.get_close_matches(str(name), valid, n=1, cutoff=0.0)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else ""
    return f"{hint} Valid: {', '.join(valid) or 'none'}.".strip() if len(valid) <= 12 else hint


def choice(what: str, value: str, valid: Collection[str]) -> str:
    """Return `value` if it is one of `valid`."""
    if not isinstance(value, str) or value not in valid:
        raise ValueError(f"Unknown {what} {value!r}. {suggest(value, valid)}")
    return value


def positive(what: str, value: Any, *, or_zero: bool = False) -> float:
    """Return `value` as a float if it is finite and positive."""
    try:
        number = math.nan if isinstance(value, str | bool) else float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number) or number < 0 or (number == 0 and not or_zero):
        kind = "non-negative" if or_zero else "positive"
        raise ValueError(f"{what} must be a finite, {kind} number, not {value!r}.")
    return number


def probability(what: str, value: Any) -> float:
    """Return `value` as a float if it is above 0 and at most 1."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) <= 1:
        raise ValueError(f"{what} must be a probability above 0 and at most 1, not {value!r}.")
    return float(value)


def count(what: str, value: Any, minimum: int = 1) -> int:
    """Return `value` if it is an integer of at least `minimum`."""
    whole = type(value) is int or (
        not isinstance(value, bool) and isinstance(value, numbers.Integral)
    )
    if not whole or int(value) < minimum:
        raise ValueError(f"{what} must be an integer of at least {minimum}, not {value!r}.")
    return int(value)


def name_rows(bad: Tensor, offset: int = 0) -> str:
    """Name the first few rows at which the mask `bad` is set."""
    rows = (bad.nonzero().flatten() + offset).tolist()
    more = f" and {len(rows) - 8} more" if len(rows) > 8 else ""
    return f"row{'s' * (len(rows) > 1)} {', '.join(map(str, rows[:8]))}{more}"


def warn(message: str) -> None:
    """Warn at the line of the user's code that called rgpr."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("rgpr.", "contextlib")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
