"""Sets and intervals that hold the target at a stated level. docs/extension.md has the proofs."""

import math
from functools import cache, cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from rgpr.checks import share
from rgpr.decisions import ranks
from rgpr.precision import sorted_columns
from rgpr.records import Record


class Coverage(Record):
    """How badly the true targets of the held-out rows fit."""

    scores: Tensor  # They are sorted. A regression has a column for each output.
    classes: Tensor
    inputs: Tensor  # The inputs are numbered in the order of their scores.
    count: int  # Of the held-out inputs, of which some may have no score.

    @classmethod
    def of(cls, scores: Tensor, classes: Tensor, inputs: Tensor, count: int) -> Self:
        """Nothing is left that tells where a row stood in its data."""
        order = ranks.by_score(scores.reshape(len(inputs), -1)[:, 0], classes)
        _, first, kinds = np.unique(inputs[order].numpy(), return_index=True, return_inverse=True)
        renumbered = torch.from_numpy(first.argsort().argsort()[kinds])
        return cls(sorted_columns(scores), classes[order], renumbered, count)

    @cached_property
    def _known(self) -> dict[tuple[float, int], Tensor]:
        return {}

    def thresholds(self, level: float, classes: int) -> Tensor:
        """What new scores stay within this often: for each class, or else for each output."""
        level = share("level", level, 0.9)
        if (self.count + 1) * (1 - level) + 1e-9 < 1:
            needed = math.ceil(level / (1 - level) - 1e-9)
            raise ranks.too_few(f"A level of {level:g}", needed, self.count, "Lower the level")
        if (level, classes) not in self._known:
            self._known[level, classes] = self._thresholds(level, classes)
        return self._known[level, classes]

    def _thresholds(self, level: float, size: int) -> Tensor:
        if not size:
            return ranks.threshold(self.scores, self.inputs, self.count, level)
        found = self._by_class(level, size, spare=1)
        if len(self.inputs) == len(self.inputs.unique()) == self.count:
            return found
        # With one score for each input, the classes' promises add up to the overall one. With
        # several they need not, since a class counts for more in an input that has much of it. So
        # a common floor raises the thresholds.
        covered = self.scores <= self._by_class(level, size, spare=0)[self.classes]
        scores, order = self.scores.masked_fill(covered, -1).sort()
        return found.maximum(ranks.threshold(scores, self.inputs[order], self.count, level))

    def _by_class(self, level: float, size: int, spare: int) -> Tensor:
        counts = ranks.inputs_by_class(self.classes, self.inputs, size)

        def among(rows: Tensor) -> Tensor:
            inputs = self.inputs[rows]
            return ranks.threshold(self.scores[rows], inputs, len(inputs.unique()), level, spare)

        @cache
        def pooled(most: int) -> Tensor:
            return among(counts[self.classes] <= most)

        found = self.scores.new_empty(size)
        for count in counts.unique().tolist():
            alike = (counts == count).nonzero()[:, 0]
            # The new row is counted too, so that the groups treat it just like a held-out row.
            most = _largest_pooled(counts.index_add(0, alike[:1], torch.tensor([1])), level)
            if count < most:
                found[alike] = pooled(most)
            else:
                found[alike] = torch.stack([among(self.classes == each) for each in alike])
        return found


def _largest_pooled(counts: Tensor, level: float) -> int:
    """The classes with too few rows form one pool. If that is too small too, the next ones join."""
    enough = ranks.rows_for_a_class(len(counts), level)
    counts = counts[counts > 0].sort().values
    few = int((counts < enough).sum())
    if not few:
        return 0
    needed = int((counts.cumsum(0) < 1 / (1 - level) - 1e-6).sum()) + 1
    return int(counts[: max(few, needed)][-1])
