"""Progress bars, which appear only in a terminal or in Jupyter, and only after a while."""

import os
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
DELAY = 2.0  # seconds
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


def counted(items: Iterable[T], total: int | None, label: str, unit: str = "batch") -> Iterator[T]:
    """The items, with a bar if there are several and it has a label."""
    if total == 1 or not label or not _wanted or os.getenv("TQDM_DISABLE"):
        yield from items
        return
    from tqdm.auto import tqdm  # This gives a widget in Jupyter, and text elsewhere.

    with tqdm(None, label, total, leave=False, unit=unit, delay=DELAY, disable=None) as bar:
        try:
            for item in items:
                yield item
                bar.update()
        finally:  # Jupyter would keep an unfinished bar in red, though a loop may well stop early.
            bar.total = bar.n
