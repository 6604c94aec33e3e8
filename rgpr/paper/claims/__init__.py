"""Every figure, table and proposition of both papers, with the rule that judges it."""

from __future__ import annotations

import re
from collections.abc import Sequence

import pandas as pd

from rgpr.paper.claims import aims, far_away, near_data, poster, theory
from rgpr.paper.claims.verdicts import OURS, PAPER, POSTER, Claim


def _place(claim: Claim) -> tuple[int, int, int]:
    """By paper; there, statements as they are listed, then figures and tables by their number."""
    numbered = re.match(r"(Fig|Table)\D+(\d+)", claim.item)
    place = (1 + (numbered[1] == "Table"), int(numbered[2])) if numbered else (0, 0)
    return [PAPER, POSTER, OURS].index(claim.source), *place


_PARTS = (theory, far_away, near_data, poster, aims)
CLAIMS = sorted((claim for part in _PARTS for claim in part.CLAIMS), key=_place)
_AIMS = {"reproduced": "met", "differs": "missed"}


def scoreboard(runs: Sequence[pd.DataFrame], notebook: str | None = None) -> pd.DataFrame:
    """One row per case of each claim, or of one notebook's claims, judged on `runs`."""
    rows = pd.DataFrame(
        {"source": claim.source, "item": claim.item, "notebook": claim.notebook, "rule": claim.rule}
        | outcome._asdict()
        for claim in CLAIMS
        if notebook in (None, claim.notebook)
        for outcome in claim.outcomes(runs)
    )
    verdicts = rows["verdict"]
    return rows.assign(verdict=verdicts.where(rows["source"] != OURS, verdicts.replace(_AIMS)))
