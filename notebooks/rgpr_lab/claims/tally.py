"""Counting verdicts. Every count that a page shows comes from here."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from rgpr_lab.claims import findings
from rgpr_lab.claims.verdicts import Judged
from rgpr_lab.profiles import PROFILES

_FOR = (findings.NUMBERS, findings.DIRECTION, findings.MET)
_AGAINST = (findings.DIFFERS, findings.MISSED)
_TOY = "on toy problems or formulas, which need no large run"
_SCALES = {
    "quick": "on small stand-ins for the real benchmarks",
    "cpu": "on the real benchmarks, but mostly with smaller networks and less training than the "
    "papers had",
    "paper": "at the papers' own scale",
}


@dataclass(frozen=True)
class Tally:
    """Some claims. Each counts once, with the verdict of its weakest case."""

    claims: list[Judged]

    @classmethod
    def of(cls, board: Iterable[Judged], *sources: str) -> Tally:
        """Of the claims from these sources."""
        return cls([judged for judged in board if judged.claim.source in sources])

    def having(self, *verdicts: str) -> list[Judged]:
        """The claims with one of these verdicts."""
        return [judged for judged in self.claims if judged.verdict in verdicts]

    @property
    def held(self) -> list[Judged]:
        """The claims that reproduce, or the aims that are met."""
        return self.having(*_FOR)

    @property
    def failed(self) -> list[Judged]:
        """The claims that differ, or the aims that are missed."""
        return self.having(*_AGAINST)

    @property
    def unsettled(self) -> list[Judged]:
        """All others."""
        return [judged for judged in self.claims if judged.verdict not in _FOR + _AGAINST]

    @property
    def scales(self) -> dict[str, int]:
        """How many claims were judged at each scale. A claim counts with its smallest run."""
        found = Counter[str]()
        for claim, outcomes in self.claims:
            if profiles := [outcome.profile for outcome in outcomes if outcome.profile]:
                smallest = min(profiles, key=list(PROFILES).index)
                found[_TOY if claim.synthetic else _SCALES[smallest]] += 1
        return dict(found.most_common())
