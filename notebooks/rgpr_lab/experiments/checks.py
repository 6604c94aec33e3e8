"""Checks of what the user has typed, with errors that say what would have been valid."""

from __future__ import annotations

import difflib
from collections.abc import Collection


def suggest(name: object, valid: Collection[str]) -> str:
    """A sentence with the valid name nearest to `name`, and all of them if they are few."""
    sentences = [
        f"Did you mean {each!r}?" for each in difflib.get_close_matches(str(name), valid, 1, 0)
    ]
    if len(valid) <= 12:
        sentences.append(f"Valid: {', '.join(valid) or 'none'}.")
    return " ".join(sentences)


def choice(what: str, value: str, valid: Collection[str]) -> str:
    """Return `value` if it is one of `valid`."""
    if value not in valid:
        raise ValueError(f"Unknown {what} {value!r}. {suggest(value, valid)}")
    return value


def positive(what: str, value: float) -> float:
    """Return `value` if it is finite and above zero."""
    if not 0 < value < float("inf"):
        raise ValueError(f"{what} must be a finite, positive number, not {value!r}.")
    return value


def count(what: str, value: int, minimum: int = 1) -> int:
    """Return `value` if it is at least `minimum`."""
    if value < minimum:
        raise ValueError(f"{what} must be an integer of at least {minimum}, not {value!r}.")
    return value
