"""Reading a table that must hold nothing but numbers, as a benchmark's file does."""

from __future__ import annotations

import os

import numpy as np
from numpy.typing import NDArray

from rgpr_lab.data.table.cells import Table, reading


def read(path: str | os.PathLike[str], target: str = "") -> NDArray[np.float64]:
    """The numbers below the header, with the column `target` (by default the last) moved last."""
    with reading(path) as file:
        table = Table(file)
        if len(table.columns) < 2:
            raise ValueError("a table needs two or more columns, separated by commas.")
        last = table.find(target) if target else table.columns[-1]
        for cells in table.columns:
            cells.require_numbers()
            if cells.is_gap.any():
                raise ValueError(f"{cells.place(cells.is_gap)}. Fill it in, or delete the row.")
    return np.column_stack([*(c.numbers for c in table.columns if c is not last), last.numbers])
