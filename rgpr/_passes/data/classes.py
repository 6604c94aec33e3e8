"""Which logit a label means. Every call that takes labels matches their names here."""

from __future__ import annotations

import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, Subset

from rgpr._core.arguments import suggest
from rgpr._passes.data import arrays
from rgpr._passes.data.schema import Schema

TARGET_KEYS = ("targets", "target", "y", "labels", "label")
_REMEDY = "List the network's classes in the order of its logits, as classes= of rgpr.fit."


def of_data(data: Any) -> list[str] | None:
    """The names that a data set's label numbers stand for, if it has any."""
    while isinstance(data, DataLoader | Subset):
        data = data.dataset
    if isinstance(data, ConcatDataset):
        return _common([of_data(part) for part in data.datasets])
    if getattr(data, "target_transform", None) is not None:  # which may renumber them
        return None
    names = getattr(data, "classes", None)
    if hasattr(data, "column_names"):  # Hugging Face's data sets keep them with the column
        column = next((data.features[k] for k in TARGET_KEYS if k in (data.features or ())), None)
        names = getattr(getattr(column, "feature", column), "names", None)
    return list(map(str, names)) if isinstance(names, list | tuple) and names else None


def of_logits(network: object, size: int, *listed: list[str] | None) -> list[str] | None:
    """The names of the network's `size` classes: its own, or else those of a data set.

    The data set's also serve if none of them is the network's, since they are another spelling.
    """
    by_number = getattr(getattr(network, "config", None), "id2label", None) or {}
    own = [str(by_number[key]) for key in sorted(by_number, key=int)]
    whole = next((names for names in listed if names and len(names) == size), None)
    if not size or len(own) != size:
        return whole
    if whole is None or any(logit is not None for logit in _logits(whole, own)):
        return own
    return whole


def numbered(targets: Any, listed: list[str] | None, schema: Schema) -> Any:
    """Labels as the numbers of their logits, and any other targets as they are.

    Args:
        targets: Of one batch: names, numbers, or for several labels a column for each.
        listed: The names that the data set's own numbers or columns stand for, if it has any.
        schema: Has the names of the logits.
    """
    if _are_names(targets):
        names, own = np.unique(np.asarray(targets, dtype=str), return_inverse=True)
        logits = _known(names.tolist(), schema.classes or [])
        return torch.tensor(logits)[own.reshape(np.shape(targets))]
    if not schema.class_count:
        return targets
    if not schema.family.HAS_CLASSES:
        return _by_label(targets, arrays.column_names(targets) or listed, schema)
    if listed is None or _in_place(listed, schema):
        return targets
    y = arrays.tensor(targets, "targets").cpu().double()
    named = (y >= 0) & (y < len(listed)) & (y == y.round()) & (y != schema.ignore_index)
    present, own = y[named].long().unique(return_inverse=True)
    logits = _known([listed[number] for number in present.tolist()], schema.classes or [])
    return y.masked_scatter(named, y.new_tensor(logits)[own])


def _are_names(targets: Any) -> bool:
    if isinstance(targets, Tensor):
        return False
    cells = np.asarray(targets, dtype=object)
    return bool(cells.size) and all(isinstance(cell, str) for cell in cells.flat)


def _by_label(targets: Any, listed: list[str] | None, schema: Schema) -> Any:
    """The columns of several labels, in the order of the logits."""
    if listed is None or len(listed) != schema.class_count or _in_place(listed, schema):
        return targets
    order = torch.tensor(_known(listed, schema.classes or [])).argsort()
    y = arrays.tensor(targets, "targets")
    return y[:, order] if y.shape[1:] == order.shape else y


def _in_place(listed: list[str], schema: Schema) -> bool:
    """Whether a data set's numbers are those of the logits, as far as names can tell."""
    if listed == schema.classes:
        return True
    if any(logit is not None for logit in _logits(listed, schema.classes or [])):
        return False
    if len(listed) < schema.class_count:
        raise ValueError(
            f"The data set names {len(listed)} classes, such as {listed[0]!r}, and the network has "
            f"{schema.class_count}. It is not known which logits those names mean. {_REMEDY} If "
            "the numbers are right as they are, add names for the rest to the data set's classes."
        )
    return True


def _known(names: list[str], classes: list[str]) -> list[int]:
    logits = _logits(names, classes)
    if None in logits:
        name = names[logits.index(None)]
        hint = f"{suggest(name, classes)} Rename it, or leave its rows out. " if classes else ""
        raise ValueError(
            f"The label {name!r} is neither a number nor a known class. {hint}{_REMEDY}"
        )
    return [logit for logit in logits if logit is not None]


def _logits(names: Sequence[str], classes: Sequence[str]) -> list[int | None]:
    """Each name's logit. Case and spacing do not matter, unless they tell two classes apart."""
    table: dict[str, int] = {}
    for spellings in (list(map(_plain, classes)), classes):
        counts = Counter(spellings)
        table |= {name: logit for logit, name in enumerate(spellings) if counts[name] == 1}
    return [table.get(name, table.get(_plain(name))) for name in names]


def _plain(name: str) -> str:
    """Also with each accent as one character, where macOS may store two."""
    return unicodedata.normalize("NFC", name).casefold().replace("_", " ").strip()


def _common(parts: list[list[str] | None]) -> list[str] | None:
    if None in parts:
        return None
    if any(names != parts[0] for names in parts):
        raise ValueError(
            "The parts of this ConcatDataset have different classes, so one number would mean "
            "several of them. Give every part the same classes."
        )
    return parts[0]
