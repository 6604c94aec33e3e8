"""From an array, a DataFrame or a list of numbers to a tensor."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rgpr.checks import name_rows
from rgpr.precision import surely_finite


def is_array(value: object) -> bool:
    """Whether it is a tensor, an array or a DataFrame."""
    return hasattr(value, "__array__")


def is_numbers(value: object) -> bool:
    """Whether it is a list of numbers, or of such lists, as a tokenizer gives by default."""
    if not isinstance(value, list | tuple) or not value:
        return False
    return isinstance(value[0], numbers.Number | np.bool_) or is_numbers(value[0])


def is_numeric(value: Any) -> bool:
    """Whether it is meant as an array of numbers."""
    kind = getattr(getattr(value, "dtype", None), "kind", "f")
    return is_numbers(value) or (is_array(value) and kind in "biuf")


def tensor(value: Any, what: str) -> Tensor:
    """Convert, or say why not. `what` names the value in that error."""
    if isinstance(value, Tensor):
        return value
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(
            f"The rows of the {what} differ in length. Pad them, as a tokenizer does with "
            "padding=True, or pass them as a Dataset."
        ) from error
    if array.dtype.kind == "O" and hasattr(value, "iloc"):
        array = _from_mixed_columns(value, what)
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"The {what} must be numbers, not {array.dtype}. Tokenize texts, and turn images "
            "into tensors."
        )
    native = array.dtype.newbyteorder("=")
    return torch.from_numpy(np.require(array, native, ["C_CONTIGUOUS", "WRITEABLE"]))


def _from_mixed_columns(table: Any, what: str) -> Any:
    """Boolean and nullable columns are numbers too, and a gap becomes NaN."""
    frame = table.to_frame() if table.ndim == 1 else table
    for name, column in frame.items():
        if column.dtype.kind not in "biuf" and not all(is_numbers([v]) for v in column.dropna()):
            raise TypeError(
                f"The {what} must be numbers, but the column {name!r} holds {column.dtype}: "
                "encode it, as pandas.get_dummies does, or drop it."
            )
    return table.astype("Float64").to_numpy("float64", na_value=np.nan)


def require_finite(values: Tensor, what: str, offset: int) -> None:
    """Name the rows that hold NaN or inf. `offset` is the first row's number."""
    if not values.is_floating_point() or surely_finite(values):
        return
    bad = ~values.isfinite().reshape(len(values), -1).all(dim=1)
    if bad.any():
        raise ValueError(
            f"The {what} contain NaN or inf in {name_rows(bad, offset)} (counted from 0): "
            "remove or impute those values."
        )


def column_names(value: Any) -> list[str] | None:
    """The names of a DataFrame's columns. One that merely numbers them is read like an array."""
    labels = list(getattr(value, "columns", ()))
    return None if labels == list(range(len(labels))) else list(map(str, labels))


def with_columns(frame: Any, names: list[str], fitted: list[str]) -> Any:
    """The columns `fitted` of a DataFrame whose own are `names`."""
    if names == fitted:
        return frame
    unclear = [name for name in fitted if names.count(name) != 1 or fitted.count(name) != 1]
    if unclear:
        raise ValueError(
            f"The model was fitted on the columns {fitted}, but the DataFrame has {names}: add or "
            f"rename columns, so that it has each of {unclear} once."
        )
    return frame.iloc[:, [names.index(name) for name in fitted]]


def index_of(batch: Any) -> Any:
    """The index of the first DataFrame or Series in a batch, or None if it holds neither."""
    if hasattr(batch, "iloc"):
        return batch.index
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    if not isinstance(batch, tuple | list) or is_numbers(batch):
        return None
    return next((index for index in map(index_of, batch) if index is not None), None)
