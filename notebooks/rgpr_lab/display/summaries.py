"""One figure across many runs: a row for each case, and a marker for each method."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from rgpr_lab import results
from rgpr_lab.claims.verdicts import case_name
from rgpr_lab.display import plots

Look = Mapping[str, Any]
RIVAL: Look = {"color": "0.55", "marker": "|", "markersize": 9}


def joined(runs: Sequence[pd.DataFrame], *parameters: str) -> pd.DataFrame:
    """The rows of all runs, with a column `case` that names each by those of its parameters."""

    def name(rows: pd.DataFrame) -> str:
        values = results.parameters(rows)
        in_full = ", 100 epochs" * (values.get("training") == "paper")
        return case_name({key: values[key] for key in parameters}) + in_full

    return pd.concat([rows.assign(case=name(rows)) for rows in runs], ignore_index=True)


def look(method: str, *, hollow: bool = False, marker: str = "o") -> Look:
    """A marker in that method's colour. Hollow ones are for a method without RGPR."""
    colour = plots.COLOURS[method]
    return {"color": colour, "marker": marker, "markerfacecolor": "none" if hollow else colour}


def dots(
    panels: Mapping[str, pd.DataFrame],
    looks: Mapping[str, Look],
    label: str,
    title: str,
    rows: pd.DataFrame,
    *,
    lines: Mapping[str, float] | None = None,
    limits: tuple[float, float] | None = None,
    log: bool = False,
) -> None:
    """Draw tables as markers along a line for each of their rows.

    Args:
        panels: By title. Columns that have no look share one, as "rivals".
        looks: By column.
        label: Of the axis, which is in percent unless it is logarithmic.
        title: What the figure shows.
        rows: The results that it is made from.
        lines: By panel, a value to mark.
        limits: Of the axis, if all panels are to share them.
        log: Whether the axis is logarithmic.
    """
    names = list(dict.fromkeys(name for table in panels.values() for name in table.index))
    # Each kind of marker has a height of its own within the row, so that none hides another.
    offsets = {name: (i - (len(looks) - 1) / 2) * 0.7 / len(looks) for i, name in enumerate(looks)}
    height = 2.1 + (0.16 + 0.07 * len(looks)) * len(names)
    figure, axes = plots.panels(len(panels), height=height, sharey=True)
    figure.set_figwidth(max(figure.get_figwidth(), 10))
    figure.set_layout_engine("constrained", wspace=0.06)
    handles = {}
    for ax, (name, table) in zip(axes, panels.items(), strict=True):
        for column, values in sorted(table.items(), key=lambda item: item[0] in looks):
            places = [names.index(row) + offsets.get(column, 0) for row in table.index]
            style = looks.get(column, RIVAL)
            (line,) = ax.plot(values, places, linestyle="", clip_on=False, **style)
            handles[column if column in looks else "rivals"] = line
        if lines:
            ax.axvline(lines[name], color="black", linewidth=0.8, zorder=0)
        ax.set(title=name, xlabel=label, yticks=range(len(names)), yticklabels=names)
        ax.set_ylim(len(names) - 0.5, -0.5)
        ax.grid(axis="y", linewidth=0.4)
        if log:
            plots.plain_log(ax.xaxis)
        else:
            plots.percent(ax.xaxis)
            ax.locator_params(
                axis="x", nbins=8 if len(panels) == 1 else 4 if len(panels) < 4 else 2
            )
        if limits:
            ax.set_xlim(limits)
    order = [name for name in [*looks, "rivals"] if name in handles]
    figure.legend([handles[n] for n in order], order, loc="outside right center", frameon=False)
    plots.finish(figure, title, rows)
