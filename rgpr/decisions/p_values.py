"""The share of the held-out inputs that are at least as novel as a new one."""

from typing import Self

import torch
from torch import Tensor

from rgpr.decisions import ranks
from rgpr.likelihoods import Columns
from rgpr.records import Record
from rgpr.sums import wild
from rgpr.sums.rare import FEWEST

FEWEST_ROWS = 19  # So many must be held out for a p-value of 0.05.
_LEVEL = 0.05
_TOO_OFTEN = 0.08  # This share of a class may be rejected at that level.


class Group(Record):
    """Held-out classes that look strange as a whole.

    A row's score is the largest of its views and its distance from their logits, in their units. So
    a class that is strange in one view does not excuse a row that is strange in another.
    """

    centre: Tensor
    scale: Tensor
    shift: Tensor
    table: ranks.Table

    @classmethod
    def of(cls, logits: Tensor, views: Tensor, inputs: Tensor) -> Self:
        logits, views = (each.median(dim=0).values + wild.clipped(each) for each in (logits, views))
        centre = logits.mean(dim=0)
        # A new row has had no say in the centre, so each of these is measured from the others'.
        distances = (logits - centre).norm(dim=1) * len(logits) / (len(logits) - 1)
        both = torch.column_stack([distances, views])
        scale = 1 / both.std(dim=0).maximum(1e-3 * both.abs().amax(dim=0)).clamp(min=1e-30)
        shift = -scale * both.mean(dim=0)
        table = ranks.Table.of((both * scale + shift).amax(dim=1), inputs)
        table.p_values[-1] = 0  # A row beyond the whole group gets the common p-value.
        return cls(centre, scale, shift, table)

    def __call__(self, logits: Tensor, views: Tensor) -> Tensor:
        distance = torch.linalg.vector_norm(logits - self.centre, dim=-1, keepdim=True)
        both = torch.cat([distance, views], dim=-1)
        return self.table(torch.addcmul(self.shift, both, self.scale).amax(dim=-1))


class PValues(Record):
    """A row that is ordinary for one of the groups gets that group's p-value, if it is larger."""

    common: ranks.Table
    groups: list[Group]

    @classmethod
    def of(cls, columns: Columns, classes: Tensor | None, inputs: Tensor) -> Self:
        novelty, logits, views = columns["novelty"], columns["mean"], _views(columns)
        common = ranks.Table.of(novelty, inputs)
        if classes is None:
            return cls(common, [])
        strange = _strange(common(novelty), classes, inputs, max(logits.shape[1], 2))
        return cls(common, [Group.of(logits[r], views[r], inputs[r]) for r in strange])

    def __call__(self, columns: Columns) -> Tensor:
        found = self.common(columns["novelty"])
        for group in self.groups:
            found = found.maximum(group(columns["mean"], _views(columns)))
        return found


def _views(columns: Columns) -> Tensor:
    """Without radial taps, the novelty is the only one."""
    return columns["views"] if "views" in columns else columns["novelty"][..., None]


def _strange(p_values: Tensor, classes: Tensor, inputs: Tensor, size: int) -> list[Tensor]:
    """The rows of each class that the common p-value clearly rejects too often.

    The classes with few rows are judged together, as one more group.
    """
    from scipy.special import bdtrc

    enough = ranks.rows_for_a_class(size, 1 - 2 * _LEVEL)
    alone = ranks.inputs_by_class(classes, inputs, size) >= enough
    groups = classes.where(alone[classes], -1)
    names, found = groups.unique(), []
    for name in names:
        rows = groups == name
        sizes = inputs[rows].bincount()
        rejected = ((p_values[rows] <= _LEVEL) / sizes[inputs[rows]]).sum().item()
        count = int(sizes.count_nonzero())
        by_chance = bdtrc(round(rejected) - 1, count, _LEVEL)
        too_often = rejected > max(_TOO_OFTEN * count, 2) and by_chance < _LEVEL / len(names)
        if too_often and count >= FEWEST:  # The group's centre will be stored.
            found.append(rows)
    return found
