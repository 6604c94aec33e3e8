"""What a model keeps of its held-out rows, and the decisions that follow from that."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor

from rgpr._core.constants import Constants
from rgpr.decisions import acceptance, by_class, ranks

FEWEST_ROWS = 19  # held out, for a p-value of 0.05 and a level of 95 %


class Conformal(Constants):
    """The number of held-out "inputs", and as far as they are known:

    - "nonconformity", sorted, with the "owners" and the "classes" of those scores;
    - "novelty", sorted, with its "p_values", and each input's mean "novelty_by_input";
    - "groupN_...", a `by_class.region` for each group that those p-values would reject too often;
    - the "confidence" and the "mistakes" of independent rows that are not the "strangest".
    """  # noqa: D415

    def __init__(self, tensors: Mapping[str, Tensor] | Constants | None = None) -> None:
        super().__init__(tensors)
        self._groups = [name.removesuffix("centre") for name in self.keys() if "centre" in name]
        self._known: dict[tuple[object, ...], Any] = {}  # thresholds that have been asked for

    def for_p_values(self) -> Self:
        """With nothing else."""
        names = ("novelty", "p_values")
        return type(self)({n: t for n, t in self.items() if n in names or n.startswith("group")})

    def anonymous(self) -> Self:
        """The same decisions, with nothing left that tells where a row stood in its data."""
        found: dict[str, Tensor] = {}
        if "nonconformity" in self:
            scores = self["nonconformity"].reshape(len(self["owners"]), -1)[:, 0]
            order = _by_score(scores, self["classes"])
            numbers: dict[int, int] = {}  # of the inputs, in the order of their scores
            owners = [
                numbers.setdefault(old, len(numbers)) for old in self["owners"][order].tolist()
            ]
            found |= {"classes": self["classes"][order], "owners": torch.tensor(owners)}
        if "mistakes" in self:
            found["mistakes"] = self["mistakes"][_by_score(self["confidence"], self["mistakes"])]
        return self.replaced(**found)

    def p_values(self, novelty: Tensor, logits: Tensor) -> Tensor:
        """The share of the held-out inputs, and the new one itself, that are at least as novel.

        A row that is ordinary for a group of strange classes gets that group's p-value instead.
        """
        found = self._looked_up("novelty", "p_values", novelty)
        for group in self._groups:
            region = (self.like(group + name, novelty) for name in ("centre", "scale", "shift"))
            scores = by_class.strangeness(logits, novelty, *region)
            found = found.maximum(self._looked_up(f"{group}scores", f"{group}p_values", scores))
        return found

    def threshold(self, level: float) -> Tensor:
        """The nonconformity that a new input's targets stay within, at least this often."""
        inputs = int(self["inputs"])
        if (inputs + 1) * (1 - _share("level", level, 0.9)) + 1e-9 < 1:
            needed = math.ceil(level / (1 - level) - 1e-9)
            raise self._too_few(f"A level of {level:g}", needed, "Lower the level")
        if (key := (float(level),)) not in self._known:
            self._known[key] = ranks.threshold(self["nonconformity"], self["owners"], inputs, level)
        return self._known[key]  # type: ignore[no-any-return]

    def class_thresholds(self, level: float, size: int) -> Tensor:
        """The same for each of `size` classes."""
        self.threshold(level)  # which checks the level
        if (key := (float(level), size)) not in self._known:
            held_out = self["nonconformity"], self["classes"], self["owners"], size, level
            found, inputs = by_class.thresholds(*held_out), int(self["inputs"])
            if not len(self["owners"]) == len(self["owners"].unique()) == inputs:
                found = found.maximum(by_class.common_floor(*held_out, inputs))
            self._known[key] = found
        return self._known[key]  # type: ignore[no-any-return]

    def least_confidence(self, classes: int, max_error: float, probability: float) -> float:
        """See `acceptance.least_confidence`."""
        budget = _share("max_error", max_error, 0.05), _share("probability", probability, 0.9)
        if int(self["inputs"]) < (needed := acceptance.needed_rows(*budget) + 1):
            raise self._too_few(f"A max_error of {max_error:g}", needed, "Allow more errors")
        if (key := (classes, *budget)) not in self._known:
            rows = self["confidence"], self["mistakes"]
            self._known[key] = acceptance.least_confidence(*rows, classes, *budget)
        return self._known[key]  # type: ignore[no-any-return]

    def _looked_up(self, scores: str, p_values: str, values: Tensor) -> Tensor:
        return self.like(p_values, values)[ranks.search(self.like(scores, values), values)]

    def _too_few(self, what: str, needed: int, remedy: str) -> ValueError:
        return ValueError(
            f"{what} needs at least {needed:,} held-out rows, and the model was calibrated on "
            f"{int(self['inputs']):,}. {remedy}, or calibrate on more rows; rgpr.fit takes half of "
            "its validation rows for that."
        )


def of_nonconformity(scores: Tensor, classes: Tensor, owners: Tensor) -> dict[str, Tensor]:
    """The tensors for sets or intervals. A regression has a column of scores for each output."""
    scores, order = scores.sort(dim=0)
    order = order if order.ndim == 1 else order[:, 0]
    return {"nonconformity": scores, "classes": classes[order], "owners": owners[order]}


def of_novelty(novelty: Tensor, owners: Tensor) -> dict[str, Tensor]:
    """The tensors for the common p-value."""
    return dict(zip(("novelty", "p_values"), ranks.table(novelty, owners), strict=True))


def _by_score(scores: Tensor, labels: Tensor) -> Tensor:
    """An order in which tied scores go by their labels, and not by their rows."""
    order = labels.long().argsort(stable=True)
    return order[scores[order].argsort(stable=True)]


def _share(name: str, value: object, example: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) < 1:
        raise ValueError(
            f"{name} must be a share between 0 and 1, such as {example}, not {value!r}."
        )
    return float(value)
