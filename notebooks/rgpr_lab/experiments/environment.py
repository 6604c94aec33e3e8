"""The one place that chooses folders. It imports no torch, so that the command starts at once."""

from __future__ import annotations

import os
from importlib.util import find_spec
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
# In a clone this package lies among the notebooks. A wheel has those and the manual inside it.
NOTEBOOKS = PACKAGE / "notebooks" if (PACKAGE / "notebooks").is_dir() else PACKAGE.parent
COMMITTED_NETWORKS = NOTEBOOKS.parent / "networks"
MANUAL = PACKAGE / "docs" if (PACKAGE / "docs").is_dir() else NOTEBOOKS.parent / "docs"
LIBRARY = Path(find_spec("rgpr").origin).resolve().parent  # type: ignore[union-attr, arg-type]


def cache_folder() -> Path:
    """Where trained networks are kept: `RGPR_CACHE`, by default `~/.cache/rgpr`."""
    return Path(os.environ.get("RGPR_CACHE") or "~/.cache/rgpr").expanduser()


def data_folder() -> Path:
    """Where benchmarks are read and downloaded: `RGPR_DATA`, by default inside the cache."""
    return Path(os.environ.get("RGPR_DATA") or cache_folder() / "data").expanduser()
