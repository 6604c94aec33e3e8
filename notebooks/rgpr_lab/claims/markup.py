"""Verdicts and their numbers as HTML, for the notebooks and the report alike.

Styles are inline, because JupyterLab removes any others.
"""

from __future__ import annotations

from html import escape

import pandas as pd

from rgpr_lab.claims import findings
from rgpr_lab.claims.causes import CAUSES
from rgpr_lab.claims.verdicts import Judged

_COLOURS = {
    findings.NUMBERS: "#9fd0f0",
    findings.MET: "#9fd0f0",
    findings.DIRECTION: "#d5eaf8",
    findings.INCONCLUSIVE: "#f7f0c3",
    findings.DIFFERS: "#fbc993",
    findings.MISSED: "#fbc993",
}
_LEFT = ' style="text-align: left"'


def badge(verdict: str) -> str:
    """The verdict on its colour."""
    colours = f"background-color: {_COLOURS.get(verdict, '#e4e7ea')}; color: #1c1e21"
    shape = "padding: 1px 6px; border-radius: 4px; white-space: nowrap"
    return f'<span class="verdict" style="{colours}; {shape}">{verdict}</span>'


def table(frame: pd.DataFrame) -> str:
    """With one name for each row, on the left, where the report keeps it in view."""
    if isinstance(frame.index, pd.MultiIndex):
        frame = frame.set_axis([", ".join(filter(None, map(str, row))) for row in frame.index])
    head, body = frame.to_html(border=0).split("<tbody>")
    return f"{head}<tbody>{body.replace('<th', f'<th{_LEFT}')}"


def share(judged: Judged) -> str:
    """Such as "in 1 of 4 cases", unless all cases have the claim's verdict."""
    same = sum(outcome.verdict == judged.verdict for outcome in judged.outcomes)
    return "" if same == len(judged.outcomes) else f"in {same} of {len(judged.outcomes)} cases"


def entry(judged: Judged) -> str:
    """A claim and its verdict, in one line."""
    words = f"<strong>{escape(judged.claim.item)}.</strong> {escape(judged.claim.statement)}"
    return f"{words} {badge(judged.verdict)} {share(judged)}"


def evidence(judged: Judged) -> str:
    """A claim's rule, any known cause, and for each case its verdict and numbers."""
    parts = [f"<p><em>The rule:</em> {escape(judged.claim.rule)}</p>"]
    why = CAUSES.get((judged.claim.source, judged.claim.item))
    if why and judged.verdict == findings.DIFFERS:
        parts.append(f"<p><em>Why, in the project's own runs:</em> {escape(why)}</p>")
    for outcome in judged.outcomes:
        name = f"<strong>{escape(outcome.case)}</strong> " * bool(outcome.case)
        seeds = "One seed" if outcome.seeds == 1 else f"The mean of {outcome.seeds} seeds"
        if outcome.most_seeds > outcome.seeds:
            seeds += f", and {outcome.most_seeds} for some methods"
        scale = f"<br><small>{escape(outcome.scale)}. {seeds}.</small>" * bool(outcome.seeds)
        numbers = "" if outcome.numbers is None else table(outcome.numbers)
        head = f"<p>{name}{badge(outcome.verdict)}{scale}</p>"
        parts.append(f'<div class="case" id="{outcome.anchor}">{head}{numbers}</div>')
    return "".join(parts)
