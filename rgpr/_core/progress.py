"""Progress bars, which appear only in a terminal or in Jupyter, and only after a while."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

DELAY = 2.0  # seconds
_LABEL = ContextVar("label", default="")
_wanted = True


def show_progress(enabled: bool = True) -> None:
    """Turn the progress bars of `fit`, `tune` and `predict` on or off, for this process.

    A bar appears once a pass over the data has lasted two seconds, but never in a pipe or a log
    file. The environment variable `TQDM_DISABLE=1` hides it too.

    Args:
        enabled: Whether to show them.

    Examples:
        >>> rgpr.show_progress(False)
        >>> rgpr.show_progress(True)
    """
    global _wanted
    _wanted = bool(enabled)


@contextmanager
def labelled(label: str) -> Iterator[None]:
    """Name the bars in this block, unless an outer block has named them."""
    token = _LABEL.set(_LABEL.get() or label)
    try:
        yield
    finally:
        _LABEL.reset(token)


def counted(items: Iterable[T], total: int | None, unit: str) -> Iterable[T]:
    """The items, with a bar if there are several and the call has a label."""
    if total == 1 or not (_wanted and _LABEL.get()) or os.getenv("TQDM_DISABLE"):
        return items
    return _with_bar(items, total, unit)


def _with_bar(items: Iterable[T], total: int | None, unit: str) -> Iterator[T]:
    from tqdm.auto import tqdm  # a widget in Jupyter, and text elsewhere

    with tqdm(None, _LABEL.get(), total, leave=False, unit=unit, delay=DELAY, disable=None) as bar:
        try:
            for item in items:
                yield item
                bar.update()
        finally:  # Jupyter would keep an unfinished bar in red, though a loop may well stop early
            bar.total = bar.n
