"""Our own plumbing beside a library's: `OMP_NUM_THREADS=1 python benchmarks/by_hand.py`."""

from __future__ import annotations

import itertools
import tempfile
import timeit
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import pandas as pd
import torch

from rgpr.cnngp import masks
from rgpr_lab.data.table.sheet import File, Sheet


def ratio(theirs: Callable[[], object], ours: Callable[[], object]) -> float:
    """How many times as long the first takes."""
    first, second = (min(timeit.repeat(each, number=20, repeat=9)) for each in (theirs, ours))
    return first / second


def delimiters() -> str:
    """How many small tables each reader splits into their three columns."""
    table = pd.DataFrame({"floor area": [50.5, 61.25, 70.0], "town": ["Ulm", "Bad Ems", "Jena"]})
    table["price"], right = 1000.5 * table["floor area"], {"pandas": 0, "ours": 0}
    forms = list(itertools.product(",;\t|", ".,", ["", "Sales of houses\n"]))
    with tempfile.TemporaryDirectory() as folder:
        for delimiter, mark, title in forms:
            path = Path(folder) / "table.csv"
            path.write_text(title + table.to_csv(sep=delimiter, decimal=mark, index=False))
            right["ours"] += Sheet(File.at(path)).names == list(table)
            with suppress(ValueError):
                right["pandas"] += list(pd.read_csv(path, sep=None, engine="python")) == list(table)
    return f"{right} of {len(forms)}"


if __name__ == "__main__":
    images = torch.randn(128, 16, 32, 32)
    dropout = ratio(
        lambda: torch.dropout(images, 0.5, True), lambda: masks.dropout(images, 0.5, True)
    )
    print(f"torch takes {dropout:.0f} times as long for dropout.")
    print("Tables split correctly:", delimiters())
