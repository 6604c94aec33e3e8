"""The notebooks' tables."""

from __future__ import annotations

import html
from collections.abc import Sequence

import pandas as pd
from IPython.display import display
from torch import Tensor

from rgpr import metrics
from rgpr.evaluation import classifier_scores
from rgpr.paper import claims
from rgpr.paper.claims.aims import mean_aurocs
from rgpr.paper.display.plots import source

_PERCENTAGES = ["accuracy", "MMC", "AUROC", "FPR@95", "ECE", "ERR", "coverage", "standard error"]


def scores(probs: Tensor, labels: Tensor) -> dict[str, float]:
    """The usual scores of a classifier on labelled data."""
    return classifier_scores(probs, labels) | {"MMC": metrics.mmc(probs)}


def wide(results: pd.DataFrame, index: list[str], columns: list[str]) -> pd.DataFrame:
    """Spread results over rows and columns, in the order in which they were measured."""

    def ordered(keys: list[str]) -> pd.Index:
        ranked = results[keys].sort_values(keys, key=lambda key: pd.Series(key.factorize()[0]))
        return ranked.set_index(keys).index.unique()

    table = results.pivot(index=index, columns=columns, values="value")
    return table.reindex(index=ordered(index), columns=ordered(columns))


def show(
    results: pd.DataFrame,
    index: list[str],
    columns: list[str],
    *,
    paper: pd.DataFrame | None = None,
    caption: str = "",
) -> None:
    """Display results, with the paper's beside them if given, and say what they were made on."""
    caption = f"{caption} Measured on: {source(results)}.".strip()
    if paper is not None:
        paper = paper[paper["method"].isin(results["method"])]
        results = pd.concat([results.assign(by="ours"), paper.assign(by="paper")])
        columns = [*columns, "by"]
    percent = results["metric"].isin(_PERCENTAGES)
    results = results.assign(
        value=(100 * results["value"])
        .map("{:.1f}".format)
        .where(percent, results["value"].map(digits)),
        metric=results["metric"].where(~percent, results["metric"] + " %"),
    )
    table = wide(results, index, columns)
    if paper is not None:
        ours = table.columns.get_level_values("by") == "ours"
        table.loc[table.loc[:, ours].isna().all(axis=1), ours] = "not run"
    _display(table.fillna("").rename_axis(columns=[None] * len(columns)), caption)


def detectors(runs: Sequence[pd.DataFrame], kind: str, caption: str) -> None:
    """Display each detector's mean AUROC on "near" or "far" outliers, with a row for each run."""
    means = {source(rows[rows["experiment"] == "rivals"]): mean_aurocs(rows) for rows in runs}
    table = pd.DataFrame({name: 100 * each[kind] for name, each in means.items() if kind in each}).T
    best = table.eq(table.max(axis=1), axis=0)
    if len(table):
        cells = table.map("{:.1f}".format) + best.map({True: " ★", False: ""}.get)
        _display(cells.rename_axis(columns=None), f"{caption} Mean AUROC in %; ★ is the best.")


def heading(results: pd.DataFrame) -> None:
    """Display a heading that names a run's data and network."""
    last = results.iloc[-1]
    text = f"{last['data']}: {last['network']}"
    display({"text/html": f"<h3>{html.escape(text)}</h3>", "text/plain": text}, raw=True)


def rules(notebook: str) -> None:
    """Display the rules by which a notebook's claims are judged."""
    table = claims.scoreboard([], notebook).drop_duplicates("item").set_index("item")
    _display(table[["rule"]].rename_axis(index=None), "A claim counts as reproduced if:", "prose")


def verdicts(notebook: str, runs: Sequence[pd.DataFrame], caption: str) -> None:
    """Display what the rules make of `runs`, for the claims that they bear on."""
    rows = claims.scoreboard(runs, notebook).query("verdict != 'not run'")
    table = rows.set_index(["item", "case"])[["published", "ours", "verdict"]]
    if len(table):
        _display(table.rename_axis(index=[None, None]), caption, "prose")


def _display(table: pd.DataFrame, caption: str, style: str | None = None) -> None:
    text = f"<p><em>{html.escape(caption)}</em></p>{table.to_html(classes=style)}"
    display({"text/html": text, "text/plain": f"{caption}\n{table.to_string()}"}, raw=True)


def digits(value: float) -> str:
    """Three significant digits, or all those of a whole number in the thousands."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:#.3g}".rstrip(".")
