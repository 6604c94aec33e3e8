"""The notebooks' tables."""

from __future__ import annotations

import html
from collections.abc import Sequence

import pandas as pd
from torch import Tensor

from rgpr import metrics
from rgpr_lab import claims
from rgpr_lab.claims import markup
from rgpr_lab.claims.aims import mean_aurocs
from rgpr_lab.claims.findings import NOT_RUN
from rgpr_lab.display import page
from rgpr_lab.methods.scores import classifier_scores
from rgpr_lab.results import LABELS, is_share, over_seeds, source
from rgpr_lab.results import means as means

_UNITS = {"NLL": (1, 3), "interval score": (1, 2)}  # a factor, and the decimals to show
_PAIRED = "The lead is a 95 % interval, from drawing the same test rows again for both."


def scores(probs: Tensor, labels: Tensor) -> dict[str, float]:
    """The usual scores of a classifier on labelled data."""
    return classifier_scores(probs, labels) | {"MMC": metrics.mmc(probs)}


def wide(results: pd.DataFrame, index: list[str], columns: list[str]) -> pd.DataFrame:
    """Spread results over rows and columns, in the order of measuring. Seeds are averaged."""
    results = over_seeds(results)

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
    plus_minus: str = "A value with ± is the mean of several seeds, with its standard error.",
) -> None:
    """Display results, with the paper's beside them if given, and say what they were made on."""
    about, results = source(results), over_seeds(results)
    if paper is not None:
        paper = paper[paper["method"].isin(results["method"])]
        results = pd.concat([results.assign(by="ours"), paper.assign(by="paper")])
        columns = [*columns, "by"]
    percent = results["metric"].map(is_share).astype(bool)
    errors = results.get("error", pd.Series(float("nan"), results.index))
    if errors.notna().any():
        caption += f" {plus_minus}"
    results = results.drop(columns="parameters", errors="ignore").assign(
        value=list(map(_cell, results["value"], errors, percent)),
        metric=results["metric"].replace(LABELS) + percent.map({True: " in %", False: ""}),
    )
    table = wide(results, index, columns)
    if paper is not None:
        ours = table.columns.get_level_values("by") == "ours"
        table.loc[table.loc[:, ours].isna().all(axis=1), ours] = "not run"
    unnamed = {"index": [None] * len(index), "columns": [None] * len(columns)}
    _display(table.fillna("").rename_axis(**unnamed), caption.strip(), about)


def leads(results: pd.DataFrame, caption: str) -> None:
    """Display by how much `rgpr.fit` leads its best rival, for each `case` and kind of outlier."""
    results, table = results[results["experiment"].isin(["rivals", "lead"])], {}
    for case, rows in results.groupby("case", sort=False):
        for kind, scores in (100 * mean_aurocs(rows)).items():
            best = scores.drop("rgpr.fit").idxmax()
            own = (
                (rows["experiment"] == "lead") & (rows["method"] == best) & (rows["inputs"] == kind)
            )
            lower, upper = 100 * _ends(rows[own])
            table[f"{case}: {kind}"] = {
                "rgpr.fit": f"{scores['rgpr.fit']:.1f}",
                "best rival": f"{best} {scores[best]:.1f}",
                **_lead(lower, upper, 1),
            }
    _display(pd.DataFrame(table).T, f"{caption} {_PAIRED}", source(results))


def intervals(results: pd.DataFrame, index: list[str], caption: str) -> None:
    """Display the recorded leads of `rgpr.fit`, in points unless `variant` names another score."""
    results, table = results[results["experiment"] == "lead"], {}
    for keys, rows in results.groupby(index, sort=False):
        scale, decimals = _UNITS.get(rows["variant"].iloc[0], (100, 1))
        lower, upper = scale * _ends(rows)
        table[", ".join(map(str, keys))] = _lead(lower, upper, decimals)
    _display(pd.DataFrame(table).T, f"{caption} {_PAIRED}", source(results))


def _ends(rows: pd.DataFrame) -> pd.Series:
    """The two ends of an interval, each as a mean over the seeds."""
    return rows.groupby("metric")["value"].mean()[["lower", "upper"]]


def _lead(lower: float, upper: float, decimals: int) -> dict[str, str]:
    outcome = "leads" if lower > 0 else "trails" if upper < 0 else "ties"
    ends = (f"{end:+.{decimals}{'f' if abs(end) < 1e4 else 'e'}}" for end in (lower, upper))
    return {"lead": " to ".join(ends), "so it": outcome}


def heading(results: pd.DataFrame) -> None:
    """Display a heading that names a run's data and network."""
    text = source(results.tail(1))
    page.show(f"<h3>{html.escape(text)}</h3>", text)


def rules(notebook: str) -> None:
    """Display the rules by which a notebook's claims are judged."""
    for claim, _ in claims.scoreboard([], notebook):
        page.say(f"{claim.item}: {claim.rule}")


def verdicts(notebook: str, runs: Sequence[pd.DataFrame], caption: str) -> None:
    """Display each claim that `runs` bear on, with its verdict. It unfolds to its numbers."""
    folds, lines = [], [caption]
    for judged in claims.scoreboard(runs, notebook):
        if judged.verdict != NOT_RUN:
            folds.append(page.fold(markup.entry(judged), markup.evidence(judged)))
            lines.append(f"{judged.claim.item}: {judged.verdict} {markup.share(judged)}".strip())
    head = f"<p><em>{html.escape(caption)} Click a claim for its rule and its numbers.</em></p>"
    page.show(f'<div class="claims">{head}{"".join(folds)}</div>', "\n".join(lines))


def _cell(value: float, error: float, percent: bool) -> str:
    text = f"{100 * value:.1f}" if percent else digits(value)
    if pd.isna(error):
        return text
    decimals = len(text.partition(".")[2])
    spread = digits(error) if "e" in text else f"{(100 if percent else 1) * error:,.{decimals}f}"
    return f"{text} ±\N{NO-BREAK SPACE}{spread}"


def _display(table: pd.DataFrame, caption: str, about: str) -> None:
    origin, _, what = about.rpartition("run: ")
    label = f"<strong>{html.escape(origin)}run.</strong> " * bool(origin)
    head = f"<p>{label}{html.escape(caption)} <small>{html.escape(what)}.</small></p>"
    page.show(head + markup.table(table), f"{about}. {caption}\n{table.to_string()}")


def digits(value: float) -> str:
    """Three significant digits, or all those of a whole number in the thousands."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:#.3g}".rstrip(".")
