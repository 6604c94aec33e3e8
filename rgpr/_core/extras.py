"""Optional dependencies."""

from __future__ import annotations

from importlib.util import find_spec


def require(extra: str, purpose: str, *modules: str) -> None:
    """Name the extra to install if one of `modules` is missing."""
    missing = [module for module in modules if find_spec(module) is None]
    if missing:
        raise ImportError(
            f"{purpose} needs {', '.join(missing)}, from the extra '{extra}'. "
            f'In a clone of rgpr, run: pip install ".[{extra}]"'
        )
