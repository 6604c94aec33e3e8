"""Which logit a label means. Every call that takes labels matches their names here."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, Subset

from rgpr.checks import suggest
from rgpr.intake.data import arrays
from rgpr.intake.data.binding import TARGET_KEYS

_REMEDY = "List the network's classes in the order of its logits, as classes= of rgpr.fit."


def of_data(data: Any) -> list[str] | None:
    """The names that a data set's label numbers stand for, if it has any."""
    while isinstance(data, DataLoader | Subset):
        data = data.dataset
    if isinstance(data, ConcatDataset):
        return _common([of_data(part) for part in data.datasets])
    if getattr(data, "target_transform", None) is not None:  # It may renumber them.
        return None
    names = getattr(data, "classes", None)
    if hasattr(data, "column_names"):  # Hugging Face's data sets keep them with the column.
        column = next((data.features[k] for k in TARGET_KEYS if k in (data.features or ())), None)
        names = getattr(getattr(column, "feature", column), "names", None)
    return list(map(str, names)) if isinstance(names, list | tuple) and names else None


def of_logits(
    network: object, size: int, given: list[str] | None, listed: Sequence[list[str] | None]
) -> list[str] | None:
    """The names of the network's `size` classes: those given, its own, or those of a data set.

    The data set's also serve if none of them is the network's, since they are another spelling.
    """
    if given is not None:
        if not len(given) == len(set(given)) == size:
            raise ValueError(
                f"classes needs {size} distinct names, one for each class: got {given}."
            )
        return given
    by_number = getattr(getattr(network, "config", None), "id2label", None) or {}
    own = [str(by_number[key]) for key in sorted(by_number, key=int)]
    whole = next((names for names in listed if names and len(names) == size), None)
    if not size or len(own) != size:
        return whole
    return own if whole is None or Logits(own, size).found(whole) else whole


def are_names(targets: Any) -> bool:
    """Whether the targets of a batch are all text."""
    if isinstance(targets, Tensor):
        return False
    cells = np.asarray(targets, dtype=object)
    return bool(cells.size) and all(isinstance(cell, str) for cell in cells.flat)


class Logits(NamedTuple):
    """The table from names to logits."""

    names: list[str]  # It is empty if they are not known.
    size: int

    def found(self, names: Sequence[str]) -> dict[str, int]:
        """Those names that it knows. Case and spacing matter only if they tell classes apart."""
        table: dict[str, int] = {}
        for spellings in (list(map(_plain, self.names)), self.names):
            counts = Counter(spellings)
            table |= {name: logit for logit, name in enumerate(spellings) if counts[name] == 1}
        logits = {name: table.get(name, table.get(_plain(name))) for name in names}
        return {name: logit for name, logit in logits.items() if logit is not None}

    def of(self, names: Sequence[str]) -> Tensor:
        """The logit of each name."""
        found = self.found(names)
        for name in names:
            if name not in found:
                hint = f"{suggest(name, self.names)} Rename it, or leave its rows out. "
                raise ValueError(
                    f"The label {name!r} is neither a number nor a known class. "
                    f"{hint if self.names else ''}{_REMEDY}"
                )
        return torch.tensor([found[name] for name in names], dtype=torch.long)

    def for_names(self, labels: Any) -> Tensor:
        """Labels that are text, as the numbers of their logits."""
        names, numbers = np.unique(np.asarray(labels, dtype=str), return_inverse=True)
        return self.of(names.tolist())[numbers.reshape(np.shape(labels))]

    def for_numbers(self, labels: Any, listed: list[str] | None, ignored: int) -> Any:
        """The same for labels that are numbers, which stand for the `listed` names."""
        if listed is None or self._agrees_with(listed):
            return labels
        y = arrays.tensor(labels, "targets").cpu().double()
        has_name = (y >= 0) & (y < len(listed)) & (y == y.round()) & (y != ignored)
        present, numbers = y[has_name].long().unique(return_inverse=True)
        logits = self.of([listed[number] for number in present.tolist()])
        return y.masked_scatter(has_name, logits[numbers].double())

    def for_columns(self, targets: Any, listed: list[str] | None) -> Any:
        """A column for each of several labels, in the order of the logits."""
        listed = arrays.column_names(targets) or listed
        if listed is None or len(listed) != self.size or self._agrees_with(listed):
            return targets
        order = self.of(listed).argsort()
        y = arrays.tensor(targets, "targets")
        return y[:, order] if y.shape[1:] == order.shape else y

    def _agrees_with(self, listed: list[str]) -> bool:
        """Whether a data set's numbers are those of the logits, as far as names can tell."""
        if listed == self.names:
            return True
        if self.found(listed):
            return False
        if len(listed) < self.size:
            raise ValueError(
                f"The data set names {len(listed)} classes, such as {listed[0]!r}, and the network "
                f"has {self.size}. It is not known which logits those names mean. {_REMEDY} If the "
                "numbers are right as they are, add names for the rest to the data set's classes."
            )
        return True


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
