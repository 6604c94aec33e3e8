"""What a claim is, and how measurements turn into a verdict on it."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from rgpr.paper.data.datasets import TITLES
from rgpr.paper.profiles import PROFILES

PAPER, POSTER, OURS = "The RGPR paper", "The CNN+GP poster", "This project's own aims"
VERDICTS = ("reproduced", "differs", "not comparable", "not run")
Case = Mapping[str, Any]  # the parameters that a run must have


class MissingError(LookupError):
    """A rule needs a measurement that the run does not have."""


class Measured:
    """The rows of one setting of a notebook. Values are averaged over whatever is not asked for."""

    def __init__(self, rows: pd.DataFrame) -> None:
        self.rows, self.parameters = rows, json.loads(rows["parameters"].iloc[0])
        self.used = pd.Series(False, rows.index)

    def by(self, keys: str | list[str], experiment: str, metric: str, **where: Any) -> pd.Series:
        """A metric for each value of `keys`. A list in `where` asks for all that it holds."""
        chosen = (self.rows["experiment"] == experiment) & (self.rows["metric"] == metric)
        for column, wanted in where.items():
            values = wanted if isinstance(wanted, list) else [wanted]
            chosen &= self.rows[column].isin(values)
            if set(values) - set(self.rows[column][chosen]):
                raise MissingError(column, wanted)
        if not chosen.any():
            raise MissingError(experiment, metric)
        self.used |= chosen
        return self.rows[chosen].groupby(keys, sort=False)["value"].mean(skipna=False)

    def value(self, experiment: str, metric: str, **where: Any) -> float:
        """One number."""
        return float(self.by("metric", experiment, metric, **where).iloc[0])


class Finding(NamedTuple):
    """What a rule made of a run. `holds` is None if the two cannot be compared."""

    published: str
    ours: str
    holds: bool | None


class Outcome(NamedTuple):
    """One line of the scoreboard."""

    case: str
    published: str
    ours: str
    scale: str
    verdict: str


@dataclass(frozen=True)
class Claim:
    """A figure, table or proposition, and the rule by which it counts as reproduced."""

    source: str
    item: str
    notebook: str
    rule: str
    judge: Callable[[Measured], Finding]
    cases: Sequence[Case] = ({},)
    synthetic: bool = False  # whether it needs no benchmark, so that every profile can settle it

    def outcomes(self, runs: Sequence[pd.DataFrame]) -> list[Outcome]:
        """Judge each case on the largest profile among `runs`; of equals, on the first."""
        ours = [run for run in runs if run["notebook"].iloc[0] == self.notebook]
        return [self._outcome(case, map(Measured, ours)) for case in self.cases]

    def _outcome(self, case: Case, runs: Iterable[Measured]) -> Outcome:
        name = ", ".join(_NAMES.get(value, str(value)) for value in case.values() if value)
        for run in sorted(runs, key=lambda run: -list(PROFILES).index(run.parameters["profile"])):
            if any(run.parameters.get(key) != value for key, value in case.items()):
                continue
            try:
                published, ours, holds = self.judge(run)
            except MissingError:
                continue
            stand_in = run.parameters["profile"] == "quick" and not self.synthetic
            verdict = VERDICTS[2 if stand_in or holds is None else 0 if holds else 1]
            return Outcome(name, published, ours, _scale(run), verdict)
        return Outcome(name, "", "", "", "not run")


_NAMES = TITLES | {"lenet": "LeNet", "resnet18": "ResNet-18", "densenet121": "DenseNet"}
_NAMES |= {"resnet20": "public ResNet-20", "resnet56": "public ResNet-56"}
_NAMES |= {"text": "CLINC150, MiniLM", "images": "CIFAR-10, DINOv2"}


def _scale(run: Measured) -> str:
    rows = run.rows[run.used]
    seeds = len({json.loads(text)["seed"] for text in set(rows["parameters"])})
    origin = " (recorded)" if run.rows.attrs.get("recorded") else ""
    parts = [f"{run.parameters['profile']} profile{origin}", *rows["data"], *rows["network"]]
    return "; ".join(dict.fromkeys(parts)) + (f"; mean of {seeds} seeds" if seeds > 1 else "")


def settings(rows: pd.DataFrame) -> list[pd.DataFrame]:
    """Split results into runs, keeping together those that differ only in their seed."""
    keys = {
        text: json.dumps(json.loads(text) | {"seed": None}, sort_keys=True)
        for text in set(rows["parameters"])
    }
    groups = rows.groupby([rows["notebook"], rows["parameters"].map(keys)], sort=False)
    return [run.reset_index(drop=True) for _, run in groups]


def datasets(*names: str, **more: str) -> list[Case]:
    """One case per data set."""
    return [{"dataset": name, **more} for name in names]


def listed(values: Mapping[Any, float] | pd.Series, pattern: str = ".1%") -> str:
    """Such as "LLL 15.1 %, KFL 27.5 %"."""
    text = ", ".join(f"{name} {value:{pattern}}" for name, value in values.items())
    return text.replace("%", "\N{NO-BREAK SPACE}%")
