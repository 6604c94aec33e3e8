"""A sweep's means and standard errors as one table per experiment, in HTML and in LaTeX."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import pandas as pd
from pylatexenc.latexencode import UnicodeToLatexEncoder

from rgpr_lab.results import LABELS, is_share

_STATISTICS = ["mean", "std", "runs", "standard_error"]
_LATEX = UnicodeToLatexEncoder(unknown_char_policy="replace", unknown_char_warning=False)


class Table(NamedTuple):
    """One experiment's."""

    title: str
    about: str  # what all of its rows share
    html: str
    latex: str


def tables(summary: pd.DataFrame) -> Iterator[Table]:
    """With a row for each setting and method, and a column for each metric."""
    for (notebook, experiment), rows in summary.groupby(["notebook", "experiment"], sort=False):
        keys = rows.drop(columns=["notebook", "experiment", "metric", *_STATISTICS]).map(_text)
        varying = [name for name in keys if keys[name].nunique() > 1] or ["method"]
        shared = (f"{k}: {v}" for k, v in keys.iloc[0].drop(varying).items() if v)
        counts = " or ".join(map(str, sorted(set(rows["runs"]))))
        about = "; ".join([*shared, f"seeds: {counts}"])
        names = rows["metric"].map(lambda m: str(LABELS.get(m, m)) + " in %" * is_share(m))
        cells = keys[varying].assign(metric=names, cell=list(map(_cell, rows.itertuples())))
        groups = cells.groupby(varying, sort=False)
        table = pd.DataFrame(
            dict(zip(varying, key, strict=True)) | dict(zip(g["metric"], g["cell"], strict=True))
            for key, g in groups
        ).fillna("")
        markup = table.to_html(index=False, border=0)
        yield Table(f"{notebook}: {experiment}", about, markup, _latex(table, len(varying), about))


def _text(value: object) -> str:
    return "" if pd.isna(value) else f"{value:g}" if isinstance(value, float) else str(value)


def _cell(row: tuple[object, ...]) -> str:
    mean, error, metric = (getattr(row, name) for name in ("mean", "standard_error", "metric"))
    unit = 100 if is_share(metric) else 1
    return f"{unit * mean:.4g}" + ("" if pd.isna(error) else f" ± {unit * error:.2g}")


def _latex(table: pd.DataFrame, keys: int, about: str) -> str:
    def line(cells: Iterable[str]) -> str:
        return " & ".join(map(_escaped, cells))

    lines = [
        f"% Mean ± standard error over seeds. {' '.join(about.split())}. Needs booktabs.",
        rf"\begin{{tabular}}{{{'l' * keys}{'r' * (table.shape[1] - keys)}}}",
        r"\toprule",
        rf"{line(table.columns)} \\",
        r"\midrule",
        *(rf"{line(row)} \\" for row in table.itertuples(index=False)),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines)


def _escaped(text: str) -> str:
    """A row must not start with a bracket or a star, which the line break before it would take."""
    return re.sub(r"^([\[*])", r"{\1}", _LATEX.unicode_to_latex(" ".join(text.split())))
