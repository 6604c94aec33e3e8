"""Whether a whole batch differs from the held-out rows. A few monitors share one level.

docs/extension.md has the proof.
"""

import math
from collections import Counter

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rgpr.decisions.ranks import ROUNDING
from rgpr.likelihoods import Columns, Likelihood
from rgpr.records import Record

EDGES = 7  # A watched value's bin is the number of its edges that it does not exceed.
_DRAWS = 999


class Counts(Record):
    """How many of some independent rows lie above each edge of each watched value."""

    above: Tensor  # (values, edges)
    rows: int

    @classmethod
    def of(cls, likelihood: Likelihood, columns: Columns) -> "Counts":
        """First come the residual's "bins", if it has any, and then the predicted classes."""
        rows = len(columns["novelty"])
        bins = columns.get("bins", torch.zeros(rows, 0))
        counts = [(bins < EDGES - edge).sum(dim=0, dtype=torch.int32) for edge in range(EDGES)]
        above = torch.stack(counts, dim=1)
        classes = functional.pad(likelihood.tally(columns)[:, None], (0, EDGES - 1))
        return cls(torch.cat([above, classes]).int(), rows)

    def compared(self, new: "Counts") -> tuple[Tensor, Tensor]:
        """For each value, the least p-value of Fisher's exact tests, and how many there were."""
        from scipy.stats import hypergeom

        rows, both = self.rows + new.rows, self.above + new.above
        # An edge tells nothing if it splits all rows as the one before it does, or not at all.
        telling = (both > 0) & (both != functional.pad(both, (1, -1), value=rows))
        # Only one tail can be small: that of the side of the edge where the new rows are too many.
        above = new.above / new.rows > both / rows
        found = new.above.where(above, new.rows - new.above)[telling].numpy()
        of_all = both.where(above, rows - both)[telling].numpy()
        one_sided = hypergeom.sf(found - 1, rows, of_all, new.rows)
        p_values = torch.ones(both.shape, dtype=torch.float64)
        p_values[telling] = 2 * torch.from_numpy(one_sided)
        return p_values.amin(dim=1), telling.sum(dim=1)


def by_monitor(
    novelty: float, names: list[str], held_out: Counts | None, new: Counts
) -> dict[str, float]:
    """Each monitor's p-value, times what Bonferroni's rule asks, so that the least is one too.

    Each kind of monitor gets an equal share of the level, however many columns or taps it has.

    Args:
        novelty: The p-value of `stranger`.
        names: Of the monitors behind the bins. The part before a colon is the kind.
        held_out: A file of an earlier release has none.
        new: Of the batch.
    """
    if held_out is None:
        return {"novelty": novelty}
    p_values, tests = held_out.compared(new)
    names = names + ["classes"] * (len(tests) - len(names))
    by_kind = Counter(novelty=1)
    for name, count in zip(names, tests.tolist(), strict=True):
        by_kind[_kind(name)] += count
    kinds = len(+by_kind)
    found = {"novelty": min(1.0, kinds * novelty)}
    for name, p_value, count in zip(names, p_values.tolist(), tests.tolist(), strict=True):
        adjusted = p_value * kinds * by_kind[_kind(name)] if count else 1.0
        found[name] = min(found.get(name, 1.0), adjusted)
    return found


def _kind(name: str) -> str:
    return name.partition(":")[0]


def stranger(held_out: Tensor, new: Tensor) -> float:
    """How often a random split of all the novelties gives the new part such high ranks."""
    values, order = torch.cat([held_out, new]).sort()
    steps = values.diff(prepend=values[:1]) > ROUNDING * values.abs().clamp(max=1e300)
    _, tied, sizes = steps.cumsum(0).unique_consecutive(return_inverse=True, return_counts=True)
    ranks = (sizes.cumsum(0) - sizes.double() / 2)[tied] / len(values)
    # Cubes of the ranks notice a few very strange rows as well as a slight shift of all rows.
    scores = (ranks**3 - (ranks**3).mean()).numpy()
    part = (order >= len(held_out)).numpy()
    if len(new) >= len(held_out):  # One part's sum decides the other's, so the smaller is drawn.
        scores, part = -scores, ~part
    found, size = scores[part].sum(), int(part.sum())
    random = np.random.default_rng(order[:99].tolist())
    drawn = (random.choice(scores, size, replace=False).sum() for _ in range(_DRAWS))
    as_high = sum(int(total >= found - 1e-9) for total in drawn)
    if as_high:
        return (1 + as_high) / (1 + _DRAWS)
    return min(1 / (1 + _DRAWS), math.exp(-2 * found**2 / size))  # This is Hoeffding's bound.
