"""Predictions for the rows of a user's second table, as they are shown and saved."""

from __future__ import annotations

import math

import pandas as pd
import torch

import rgpr
from rgpr_lab.data.datasets import Splits
from rgpr_lab.data.table import unknown_cells
from rgpr_lab.data.table.dataset import NewRows, OwnTable

_NUMBERS = ["prediction", "lower_95", "upper_95"]
_SHOWN = 20  # rows


def table(own: OwnTable, rows: NewRows, model: rgpr.RGPR, data: Splits) -> pd.DataFrame:
    """Each row's ids, prediction, 95 % interval and note, in the target's own unit.

    Digits beyond the second of the narrowest interval's half-width mean nothing, and are dropped.
    """
    mean, reach = unknown_cells.intervals(model, rows, data)
    values = own.in_units(torch.stack([mean, mean - reach, mean + reach], dim=1))
    half = (values[:, 2] - values[:, 0]).min().item()
    decimals = 1 - math.floor(math.log10(half)) if 0 < half < math.inf else 0
    numbers = pd.DataFrame(values.numpy(), columns=_NUMBERS)
    numbers = numbers.round(decimals)
    if decimals <= 0 and values.abs().max() < 2**53:
        numbers = numbers.astype(int)
    return pd.concat([rows.labels, numbers.assign(note=rows.notes)], axis=1)


def shown(predictions: pd.DataFrame) -> str:
    """The first rows of that table as text, with grouped thousands."""
    first = predictions.head(_SHOWN)
    grouped = dict.fromkeys(_NUMBERS, "{:,}".format)
    lines = first.iloc[:, :-1].to_string(index=False, formatters=grouped).splitlines()
    rows = [
        f"{line}  {note}".rstrip()
        for line, note in zip(lines, ["", *first.iloc[:, -1]], strict=False)
    ]
    more = len(predictions) - len(first)
    return "\n".join([*rows, *[f"… and {more:,} more."] * (more > 0)])
