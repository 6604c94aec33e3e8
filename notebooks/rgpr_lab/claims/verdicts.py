"""What a claim is, and how measurements turn into a verdict on it."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from rgpr_lab.claims.findings import NOT_COMPARABLE, NOT_RUN, VERDICTS, Finding
from rgpr_lab.claims.measured import Measured, MissingError
from rgpr_lab.data.datasets import TITLES
from rgpr_lab.profiles import PROFILES

PAPER, POSTER, OURS = "The RGPR paper", "The CNN+GP poster", "This project's own aims"
# The values that a run's parameters must have, if it has them. One of `_FAMILIES` stands for any of
# its networks, so that a claim is judged on the best-trained one at hand.
Case = Mapping[str, Any]
_FAMILIES = {  # each ends with the public networks, the most accurate last
    "resnet": ["resnet18", "resnet20", "resnet56"],
    "densenet": ["densenet121", "densenet100"],
}
_ARCHITECTURES = {
    "mnist": ["lenet"],
    "cifar10": ["resnet18", "densenet121", "resnet20", "resnet56", "densenet100"],
    "svhn": ["resnet18", "densenet121"],
    "cifar100": ["resnet18", "densenet121", "densenet100"],
}
NETWORKS = [{"dataset": d, "architecture": a} for d, each in _ARCHITECTURES.items() for a in each]

_NAMES = TITLES | {"lenet": "LeNet", "resnet18": "ResNet-18", "densenet121": "DenseNet"}
_NAMES |= {"resnet20": "public ResNet-20", "resnet56": "public ResNet-56"}
_NAMES |= {"densenet100": "public DenseNet", "resnet": "best ResNet", "densenet": "best DenseNet"}
_NAMES |= {"classifier": "photographs, ResNet-18", "encoder": "photographs, DINOv2"}
_NAMES |= {"text": "CLINC150, MiniLM", "images": "CIFAR-10, DINOv2"}


class Outcome(NamedTuple):
    """The verdict on one case of a claim, with the numbers and the run that it rests on."""

    case: str
    anchor: str
    verdict: str
    numbers: pd.DataFrame | None = None
    scale: str = ""
    seeds: int = 0  # of the method that has the fewest
    most_seeds: int = 0
    profile: str = ""


@dataclass(frozen=True)
class Claim:
    """A figure, table or proposition: what it says in words, and the rule that judges it."""

    source: str
    item: str
    notebook: str
    statement: str
    rule: str
    judge: Callable[[Measured], Finding]
    cases: Sequence[Case] = ({},)
    synthetic: bool = False  # whether it needs no benchmark, so that every profile can settle it

    @property
    def anchor(self) -> str:
        """Its name in a link."""
        return _slug({PAPER: "paper", POSTER: "poster", OURS: "aim"}[self.source], self.item)

    def judged(self, runs: Sequence[pd.DataFrame]) -> Judged:
        """Judge each case on the largest of `runs` that can settle it; of equals, on the first."""
        ours = [run for run in runs if run["notebook"].iloc[0] == self.notebook]
        return Judged(self, [self._outcome(case, map(Measured, ours)) for case in self.cases])

    def _outcome(self, case: Case, runs: Iterable[Measured]) -> Outcome:
        name = case_name(case)
        anchor = _slug(self.anchor, name or "numbers")
        for run in sorted(runs, key=_size, reverse=True):
            if not matches(run.parameters, case):
                continue
            try:
                verdict, numbers = self.judge(run)
            except MissingError:
                continue
            profile = run.parameters["profile"]
            if profile == "quick" and not self.synthetic:
                verdict = NOT_COMPARABLE
            return Outcome(name, anchor, verdict, numbers, run.scale, *run.seed_counts, profile)
        return Outcome(name, anchor, NOT_RUN)


class Judged(NamedTuple):
    """A claim and the outcome of each of its cases."""

    claim: Claim
    outcomes: list[Outcome]

    @property
    def verdict(self) -> str:
        """The weakest of the cases that could be judged."""
        found = [outcome.verdict for outcome in self.outcomes]
        judged = [verdict for verdict in found if verdict not in (NOT_COMPARABLE, NOT_RUN)]
        order = list(VERDICTS).index
        return max(judged, key=order) if judged else min(found, key=order)


def settings(rows: pd.DataFrame) -> list[pd.DataFrame]:
    """Split results into runs, keeping together those that differ only in their seed."""
    keys = {
        text: json.dumps(json.loads(text) | {"seed": None}, sort_keys=True)
        for text in set(rows["parameters"])
    }
    groups = rows.groupby([rows["notebook"], rows["parameters"].map(keys)], sort=False)
    return [run.reset_index(drop=True) for _, run in groups]


def case_name(case: Case) -> str:
    """Such as "CIFAR-10, ResNet-18"."""
    return ", ".join(_NAMES.get(value, str(value)) for value in case.values() if value)


def datasets(*names: str, **more: str) -> list[Case]:
    """One case per data set."""
    return [{"dataset": name, **more} for name in names]


def matches(parameters: Mapping[str, Any], case: Case) -> bool:
    """Whether a run with these parameters counts for that case."""
    return all(
        key not in parameters or parameters[key] in _FAMILIES.get(value, [value])
        for key, value in case.items()
    )


def _size(run: Measured) -> tuple[int, bool, int]:
    """The paper's own network and schedule come first, and then a fully trained public network."""
    values = run.parameters
    name, profile = values.get("architecture"), values["profile"]
    public = max(family.index(name) if name in family else 0 for family in _FAMILIES.values())
    as_the_paper = "paper" in (profile, values.get("training")) and not public
    return list(PROFILES).index(profile), as_the_paper, public


def _slug(*words: str) -> str:
    return "-".join(re.findall(r"[a-z0-9]+", " ".join(words).lower()))
