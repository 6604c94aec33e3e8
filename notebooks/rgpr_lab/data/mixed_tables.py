"""Real tables with skewed amounts, categories and a rarer class."""

from __future__ import annotations

import io
from typing import NamedTuple

import pandas as pd
import torch

from rgpr_lab.data import sources
from rgpr_lab.data.datasets import Splits

_ADDRESS = "jbrownlee/Datasets/d20fcb6402ae34e653d4513b00f39257bb37ed7f/"
_COLUMNS = {
    "abalone": "sex length diameter height weight meat gut shell rings",
    "german": """account months history purpose amount savings employed instalments status
    guarantor resident property age plans housing loans job dependants telephone foreign risk""",
}
_RARE_FROM = {"abalone": 15, "german": 2}  # An old shell has so many rings, and a bad loan is 2.
_TITLES = {"abalone": "Abalone", "german": "German credit"}


class Table(NamedTuple):
    """A table's rows in three parts. The label 1 is the rarer class."""

    splits: Splits
    columns: list[str]
    amounts: list[int]  # These columns have many values. The others are dummies or small counts.

    def frame(self, rows: torch.Tensor) -> pd.DataFrame:
        """Some inputs, under the columns' names."""
        return pd.DataFrame(rows.numpy(), columns=self.columns)


def names(profile: str) -> list[str]:
    """The quick profile has a table that scikit-learn ships."""
    return ["breast cancer"] if profile == "quick" else list(_COLUMNS)


def split(name: str, seed: int) -> Table:
    """45 % of the rows train and 30 % validate. All are standardised by the training rows."""
    inputs, rare = _read(name)
    order = torch.randperm(len(rare), generator=torch.Generator().manual_seed(seed))
    x, y = torch.tensor(inputs.to_numpy(float))[order], torch.tensor(rare.to_numpy(int))[order]
    cuts = [round(share * len(y)) for share in (0.45, 0.75)]
    mean, spread = x[: cuts[0]].mean(dim=0), x[: cuts[0]].std(dim=0)
    x = ((x - mean) / spread.where(spread > 0, 1.0)).float()
    parts = zip(x.tensor_split(cuts), y.tensor_split(cuts), strict=True)
    amounts = [number for number, count in enumerate(inputs.nunique()) if count > 4]
    return Table(Splits("table", _TITLES.get(name, name), *parts), list(inputs), amounts)


def _read(name: str) -> tuple[pd.DataFrame, pd.Series]:
    if name not in _COLUMNS:
        from sklearn.datasets import load_breast_cancer

        inputs, benign = load_breast_cancer(return_X_y=True, as_frame=True)
        return inputs, benign == 0
    content = sources.download(f"{name}.csv", f"{_ADDRESS}{name}.csv")
    table = pd.read_csv(io.BytesIO(content), names=_COLUMNS[name].split())
    return pd.get_dummies(table.iloc[:, :-1]), table.iloc[:, -1] >= _RARE_FROM[name]
