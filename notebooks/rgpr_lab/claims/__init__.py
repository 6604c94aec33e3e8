"""Every figure, table and proposition of both papers, with the rule that judges it."""

from __future__ import annotations

import re
from collections.abc import Sequence

import pandas as pd

from rgpr_lab.claims import aims, far_away, near_data, poster, theory
from rgpr_lab.claims.verdicts import OURS, PAPER, POSTER, Claim, Judged


def _place(claim: Claim) -> tuple[int, int, int]:
    """By paper; there, statements as they are listed, then figures and tables by their number."""
    numbered = re.match(r"(Fig|Table)\D+(\d+)", claim.item)
    place = (1 + (numbered[1] == "Table"), int(numbered[2])) if numbered else (0, 0)
    return [PAPER, POSTER, OURS].index(claim.source), *place


_PARTS = (theory, far_away, near_data, poster, aims)
CLAIMS = sorted((claim for part in _PARTS for claim in part.CLAIMS), key=_place)


def scoreboard(runs: Sequence[pd.DataFrame], notebook: str | None = None) -> list[Judged]:
    """Every claim, or those of one notebook, judged on `runs`."""
    return [claim.judged(runs) for claim in CLAIMS if notebook in (None, claim.notebook)]
