"""A prediction as a pandas table."""

from typing import Any

import pandas as pd
from torch import Tensor

from rgpr.likelihoods import Columns


def frame(columns: Columns, valid: Tensor, classes: list[str] | None, index: Any) -> Any:
    """With a line for each row or position that is `valid`, under the inputs' `index` if any."""
    cells: dict[str, Any] = {}
    for name, column in columns.items():
        values = column[valid]
        if name == "labels":
            cells["label"] = _named(values, classes)
        elif values.ndim == 1 or values.shape[1] == 1:
            cells[name] = values.flatten().numpy()
        else:
            cells |= {f"{name}_{output}": each for output, each in enumerate(values.T.numpy())}
    if valid.ndim == 1:
        return pd.DataFrame(cells, index)
    if index is None:
        index = pd.RangeIndex(len(valid), name="row")
    rows, *places = valid.nonzero().T.numpy()
    levels = [index.get_level_values(level)[rows] for level in range(index.nlevels)]
    titles = [*index.names, *(f"position_{axis}" for axis in range(len(places)))]
    return pd.DataFrame(cells, pd.MultiIndex.from_arrays([*levels, *places], names=titles))


def _named(labels: Tensor, classes: list[str] | None) -> list[Any]:
    """Each row's class, or the list of its labels."""
    if labels.ndim == 2:
        return [_named(row.nonzero()[:, 0], classes) for row in labels]
    return [classes[number] for number in labels.tolist()] if classes else labels.tolist()
