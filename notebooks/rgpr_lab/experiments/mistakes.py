"""In Jupyter, showing a mistake in a parameter or a file by its cause alone."""

from __future__ import annotations

import traceback
from pathlib import Path
from types import TracebackType
from typing import Any

from IPython import get_ipython

from rgpr_lab.experiments import environment


def show_plainly() -> None:
    """From now on, what rgpr itself refuses has no traceback. `%tb` still shows that."""
    if (shell := get_ipython()) is not None:
        shell.set_custom_exc((ValueError, TypeError, OSError), _show)


def _show(shell: Any, kind: type, error: Exception, trace: TracebackType, **options: Any) -> None:
    last = traceback.extract_tb(trace)[-1]
    folders = environment.PACKAGE, environment.LIBRARY
    ours = any(map(Path(last.filename).resolve().is_relative_to, folders))
    refused = ours and (last.line or "").startswith("raise ")  # any other error may be our own bug
    shell.showtraceback((kind, error, trace), exception_only=refused, **options)
