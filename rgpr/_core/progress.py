"""One progress bar for each call, which appears only once that call has lasted a while."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

DELAY = 2.0  # seconds
_wanted = True


class _Current(threading.local):
    task: Task | None = None


_CURRENT = _Current()


def show_progress(enabled: bool = True) -> None:
    """Turn the progress bars of `fit`, `tune` and `predict` on or off, for this process.

    A bar appears once a call has lasted two seconds. The environment variable `TQDM_DISABLE=1`
    hides it too.

    Args:
        enabled: Whether to show them.

    Examples:
        >>> rgpr.show_progress(False)
        >>> rgpr.show_progress(True)
    """
    global _wanted
    _wanted = bool(enabled)


class Task:
    """A block with a bar. One that runs inside another leaves the bar to that."""

    _bar: Any = None
    total: int | None = None
    done, unit, note, counting = 0, "step", "", False

    def __init__(self, label: str) -> None:
        self.label = label

    def __enter__(self) -> None:
        """Start the clock."""
        if _CURRENT.task is None:
            _CURRENT.task, self._due = self, time.monotonic() + DELAY

    def __exit__(self, *_: object) -> None:
        """Remove the bar."""
        if _CURRENT.task is self:
            _CURRENT.task = None
            if self._bar is not None:
                self._bar.close()

    def restart(self, total: int | None, unit: str, done: int) -> None:
        """Count something else from here on."""
        self.total, self.unit, self.done, self.note = total, unit, done, ""
        if self._bar is not None:
            self._bar.unit, self._bar.total, self._bar.initial = unit, total, done
            self._bar.reset(total)

    def refresh(self) -> None:
        """Draw the bar, if it is due."""
        now = time.monotonic()
        if now < self._due or not _wanted or os.getenv("TQDM_DISABLE"):
            return
        if self._bar is None:
            from tqdm.auto import tqdm  # a widget in Jupyter, and text elsewhere

            looks = {"unit": self.unit, "leave": False, "disable": False, "miniters": 0}
            looks["smoothing"] = 0  # a recent rate would count only the time since the last tick
            self._bar = tqdm(desc=self.label, total=self.total, initial=self.done, **looks)
        self._bar.set_postfix_str(self.note, refresh=False)
        self._bar.update(self.done - self._bar.n)
        self._due = now + min(0.1, DELAY)


def tick(note: str | None = None) -> None:
    """Show that the work goes on, perhaps with a note on how."""
    if (task := _CURRENT.task) is not None:
        task.note = task.note if note is None else note
        task.refresh()


def counted(
    items: Iterable[T],
    total: int | None,
    unit: str,
    size: Callable[[T], int] = lambda _: 1,
    done: int = 0,
) -> Iterator[T]:
    """Yield `items`, and let the bar count them, unless it is counting an outer loop."""
    task = _CURRENT.task
    if task is None or task.counting:
        yield from items
        return
    task.restart(total, unit, done)
    task.counting = True
    try:
        for item in items:
            yield item
            task.done += size(item)
            task.refresh()
    finally:
        task.counting = False
