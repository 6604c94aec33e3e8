"""Checks of arguments, with errors that say what would have been valid."""

import difflib
import math
import numbers
import warnings
from collections.abc import Collection
from importlib.util import find_spec
from inspect import currentframe
from typing import Any

from torch import Tensor

OVERFLOW = (
    "The network overflows on these data: remove the extreme rows, scale the inputs as in "
    "training, or use a wider floating-point type."
)


def suggest(name: object, valid: Collection[str]) -> str:
    """A sentence with the valid name nearest to `name`, and all of them if they are few."""
    nearest = difflib.get_close_matches(str(name), valid, n=1, cutoff=0.0)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else ""
    if len(valid) > 12:
        return hint
    return f"{hint} Valid: {', '.join(valid) or 'none'}.".strip()


def choice(what: str, value: Any, valid: Collection[str]) -> str:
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
    if not 0 <= number < math.inf or (number == 0 and not or_zero):
        kind = "non-negative" if or_zero else "positive"
        raise ValueError(f"{what} must be a finite, {kind} number, not {value!r}.")
    return number


def probability(what: str, value: Any) -> float:
    """Return `value` as a float if it is above 0 and at most 1."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) <= 1:
        raise ValueError(f"{what} must be a probability above 0 and at most 1, not {value!r}.")
    return float(value)


def share(what: str, value: Any, example: float) -> float:
    """Return `value` as a float if it lies strictly between 0 and 1."""
    if not isinstance(value, numbers.Real) or not 0 < float(value) < 1:
        raise ValueError(
            f"{what} must be a share between 0 and 1, such as {example}, not {value!r}."
        )
    return float(value)


def count(what: str, value: Any, minimum: int = 1) -> int:
    """Return `value` if it is an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{what} must be an integer of at least {minimum}, not {value!r}.")
    return int(value)


def name_rows(bad: Tensor, offset: int = 0, most: int = 8) -> str:
    """Name the first few rows at which the mask `bad` is set."""
    rows = (bad.nonzero().flatten() + offset).tolist()
    noun = "rows" if len(rows) > 1 else "row"
    more = f" and {len(rows) - most} more" if len(rows) > most else ""
    return f"{noun} {', '.join(map(str, rows[:most]))}{more}"


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Name the extra to install if one of `modules` is missing."""
    missing = [module for module in modules if find_spec(module) is None]
    if missing:
        raise ImportError(
            f"{purpose} needs {', '.join(missing)}, from the extra '{extra}'. "
            f'In a clone of rgpr, run: pip install ".[{extra}]"'
        )


def warn(message: str) -> None:
    """Warn at the line of the user's code that called rgpr."""
    frame, level = currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith(("rgpr.", "contextlib")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
