"""What `rgpr.evaluate` returns."""

import html
from dataclasses import dataclass

_PLAIN_NUMBERS = ("NLL", "Brier", "RMSE", "set size", "width")


@dataclass(frozen=True)
class Evaluation:
    """Scores that print as a table. `pandas.DataFrame(evaluation.scores).T` is that table too.

    Attributes:
        scores: {score: {method: value}}, with shares as fractions. The methods are "model", and
            for the plain network "softmax" (in a regression "network"), "energy" and "kNN".
        notes: Sentences on how to read them.
    """

    scores: dict[str, dict[str, float]]
    notes: list[str]

    def __repr__(self) -> str:
        rows = self._cells()
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = [[name.ljust(first), *map(str.rjust, cells, widths)] for name, *cells in rows]
        return "\n".join([*("  ".join(line).rstrip() for line in lines), *self.notes])

    def _repr_html_(self) -> str:
        titles, *rows = (list(map(html.escape, row)) for row in self._cells())
        head = "".join(f"<th>{title}</th>" for title in titles)
        body = "".join(
            f'<tr><th style="text-align: left">{name}</th><td>{"</td><td>".join(cells)}</td></tr>'
            for name, *cells in rows
        )
        table = f"<thead><tr>{head}</tr></thead><tbody>{body}</tbody>"
        return f'<table class="dataframe">{table}</table><p>{html.escape(" ".join(self.notes))}</p>'

    def _cells(self) -> list[list[str]]:
        methods = list(dict.fromkeys(name for row in self.scores.values() for name in row))
        rows = [["", *methods]]
        for score, values in self.scores.items():
            form = "{:#.3g}" if score.startswith(_PLAIN_NUMBERS) else "{:.1%}"
            rows.append([score, *(form.format(values[m]) if m in values else "" for m in methods)])
        return rows
