"""Novelty is the largest of a few views, so that what one view sees no other can cancel.

The views are the overall score, each tap, and a table's worst cell. Each is put on one scale: minus
the logarithm of the share of tuning rows above it. All but the first then lose a handicap, so that
the overall score keeps nearly all of its power.
"""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from rgpr.decisions.drift import EDGES
from rgpr.extension.cells import Cells
from rgpr.formula import Names, Scores
from rgpr.intake.data.inputs import FIRST, plain_name
from rgpr.intake.passes import Pass
from rgpr.intake.taps.plan import Tap
from rgpr.likelihoods import Columns
from rgpr.precision import sorted_columns
from rgpr.records import Record
from rgpr.sums.rare import FEWEST

# To beat the overall score, a view must find a row exp(handicap) times as rare.
_OF_TABLES = 1.0  # For the distance of a table's columns together.
_OF_CELLS = 2.5  # For its worst cell, and for the mere size of a table too wide for that distance.
_OF_LAYERS = 2.0  # All hidden taps share this one.
_OF_IMAGES = 1e3  # Their size changes with the light, so it counts only beyond the fence.
_ABOVE_LAST = 8  # So many tuning rows lie above the last knot.
_NARROWEST = 0.01  # From one knot to the next, since many rows may be tied.
# Past the last knot, a view bends into a logarithm. The worst cell alone goes on straight. So where
# one cell is absurd and every view notices, its column is given as the reason.
_BEND, _STRAIGHT = 1.0, 1e6
_SHARES = (0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99)  # The drift counts the rows above these quantiles.


class Tails(Record):
    """The common scale. It is straight between knots, which lie one nat apart on it."""

    knots: Tensor  # (knots, 1, views)
    rates: Tensor  # In nats for each unit of the view, from each knot on.
    bends: Tensor  # (views,)
    handicaps: Tensor

    @classmethod
    def of(cls, values: Tensor, handicaps: list[float], *, has_cells: bool) -> Self:
        """From the tuning rows' views, (n, views), which have units of about one deviation."""
        nats = torch.arange(max(math.log(len(values) / _ABOVE_LAST), 1)).double()
        knots = _quantiles(values, 1 - (-nats).exp())
        # Past the last knot the tail counts as exponential. A few rows say little about its unit.
        excess = values - knots[-1]
        rows = (excess > 0).sum(dim=0)
        median = excess.where(excess > 0, torch.nan).nanmedian(dim=0).values.nan_to_num(0)
        unit = (rows * median / math.log(2) + 4) / (rows + 4)
        rates = 1 / torch.cat([knots.diff(dim=0).clamp(min=_NARROWEST), unit[None, None]])
        bends = torch.full_like(unit, _BEND)
        if has_cells:
            bends[-1] = _STRAIGHT
        return cls(knots, rates, bends, values.new_tensor(handicaps))

    def __call__(self, values: Tensor) -> Tensor:
        pieces = (values - self.knots).mul_(self.rates).relu_()
        between = pieces[:-1].clamp(max=1).sum(dim=0) - self.handicaps
        return torch.addcmul(between, self.bends, (pieces[-1] / self.bends).asinh())


class Views(Record):
    """A file of an earlier release has neither cells nor tails. Its one view is the overall one."""

    columns: dict[str, list[str]]  # Their names, for each input that is a table.
    cells: Cells | None = None  # Of all those columns.
    tails: Tails | None = None
    edges: Tensor | None = None  # For the drift.

    def tables(self, seen: Pass) -> list[Tensor]:
        """All tables side by side, as one matrix or none."""
        found = [seen.taps[name] for name in self.columns]
        return [torch.cat(found, dim=1)] if len(found) > 1 else found

    def beyond(self, seen: Pass) -> Tensor | None:
        """How far each cell lies outside its column, if there are cells."""
        return None if self.cells is None else self.cells(self.tables(seen)[0])

    def __call__(self, overall: Tensor, by_tap: Tensor, cells: Tensor | None) -> Tensor:
        """Each view on the common scale, (n, views)."""
        return overall if self.tails is None else self.tails(_plain(overall, by_tap, cells))

    def handicaps(self, taps: list[Tap], with_distance: Collection[str]) -> list[float]:
        """Of each view."""
        found, layers = [0.0], sum(tap.site is not None for tap in taps)
        for tap in taps:
            if tap.site is not None:
                found.append(_OF_LAYERS + math.log(layers))
            elif tap.name in with_distance:
                found.append(_OF_TABLES)
            else:
                found.append(_OF_CELLS if tap.name in self.columns else _OF_IMAGES)
        return found if self.cells is None else [*found, _OF_CELLS]

    def tuned(self, overall: Tensor, by_tap: Tensor, table: Tensor, handicaps: list[float]) -> Self:
        """With the scales of these tuning rows."""
        plain = _plain(overall, by_tap, None if self.cells is None else self.cells(table))
        tails = Tails.of(plain, handicaps, has_cells=self.cells is not None)
        edges = _edges(torch.column_stack([tails(plain).amax(dim=1), by_tap, table]))
        return replace(self, tails=tails, edges=edges)

    def explained(self, seen: Pass, scores: Scores) -> Columns:
        """See `Residual.explained`."""
        found = {} if scores.cells is None else {"column": scores.cells.argmax(dim=1, keepdim=True)}
        if self.edges is not None and scores.views is not None:
            novelty = scores.views.amax(dim=1, keepdim=True)
            within = torch.cat([novelty, scores.by_tap, *self.tables(seen)], dim=1) <= self.edges
            found["bins"] = within.view(torch.uint8).sum(dim=0, dtype=torch.uint8)
        return found

    def names(self, taps: list[str]) -> Names:
        """Of the reasons and of the drift's monitors."""
        names = [_together(tap) if tap in self.columns else f"tap: {tap}" for tap in taps]
        names += [name for columns in self.columns.values() for name in columns]
        return Names(taps, ["overall", *names], ["extremes", *names])


def _plain(overall: Tensor, by_tap: Tensor, cells: Tensor | None) -> Tensor:
    if cells is None:
        return torch.cat([overall, by_tap], dim=1)
    return torch.cat([overall, by_tap, cells.amax(dim=1, keepdim=True).relu()], dim=1)


def column_names(tap: str, names: list[str] | None, size: int) -> list[str]:
    """Columns without names go by their numbers, and those of a further input by its name too."""
    prefix = "" if tap == FIRST else f"{plain_name(tap)} "
    return [f"column: {name}" for name in names or (f"{prefix}{n}" for n in range(size))]


def _together(tap: str) -> str:
    return "columns together" if tap == FIRST else f"columns together: {plain_name(tap)}"


def _edges(watched: Tensor) -> Tensor:
    """For the tuning rows' novelty, taps and columns, (n, values): (edges, 1, values).

    The novelty's edges lie about where the strangest of so many rows does, and beyond.
    """
    outermost = min(FEWEST / len(watched), 0.5)  # No edge is the value of an extreme row.
    edges = _quantiles(watched, watched.new_tensor(_SHARES).clamp(outermost, 1 - outermost))
    # Many rows may have an edge's own value, and rounding must not decide their side.
    edges += 1e-4 * (edges[-1] - edges[0]) + 1e-5 * edges.abs()
    edges[:, 0, 0] = math.log(len(watched)) + torch.tensor([0.0] + [2.0] * (EDGES - 1))
    return edges


def _quantiles(values: Tensor, shares: Tensor) -> Tensor:
    """Of each column: (shares, 1, columns)."""
    return sorted_columns(values)[(shares * (len(values) - 1)).round().long(), None]
