"""A prediction as a pandas table."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

_MOST_CLASSES = 20  # The probabilities of more would crowd the table.


def frame(columns: dict[str, Any], valid: Tensor, classes: list[str] | None, index: Any) -> Any:
    """With a line for each row or position that is `valid`, under the inputs' `index` if any."""
    cells: dict[str, Any] = {}
    for name, column in columns.items():
        values = np.asarray(column)[valid.numpy()]
        if name in ("labels", "set"):
            cells[name.removesuffix("s")] = _named(values, classes)
        elif name == "probs":
            titles = classes or range(values.shape[1])
            if len(titles) <= _MOST_CLASSES:
                cells |= {f"prob_{t}": each for t, each in zip(titles, values.T, strict=True)}
        elif values.ndim == 1 or values.shape[1] == 1:
            cells[name] = values.flatten()
        else:
            cells |= {f"{name}_{output}": each for output, each in enumerate(values.T)}
    if valid.ndim == 1:
        return pd.DataFrame(cells, index)
    if index is None:
        index = pd.RangeIndex(len(valid), name="row")
    rows, *places = valid.nonzero().T.numpy()
    levels = [index.get_level_values(level)[rows] for level in range(index.nlevels)]
    axes = [*index.names, *(f"position_{axis}" for axis in range(len(places)))]
    return pd.DataFrame(cells, pd.MultiIndex.from_arrays([*levels, *places], names=axes))


def _named(labels: NDArray[Any], classes: list[str] | None) -> list[Any]:
    """Each row's class, or the list of its classes."""
    if labels.ndim == 2:
        return [_named(row.nonzero()[0], classes) for row in labels]
    return [classes[number] for number in labels.tolist()] if classes else labels.tolist()
