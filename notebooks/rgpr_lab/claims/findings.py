"""The kinds of verdict, and the table of numbers that goes with each."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

import pandas as pd

from rgpr_lab.claims.measured import Measured, MissingError

NUMBERS, DIRECTION, CONSTRUCTION = "the numbers agree", "the direction agrees", "by construction"
INCONCLUSIVE, DIFFERS, MET, MISSED = "inconclusive", "differs", "met", "missed"
NOT_COMPARABLE, NOT_RUN = "not comparable", "not run"
VERDICTS = {  # from the strongest support to none
    NUMBERS: "Ours are the published or the proved values, within the rule's tolerance.",
    MET: "An aim of this project is reached.",
    DIRECTION: "The effect goes the published way. Its size is not claimed to be the same.",
    CONSTRUCTION: "It is true by construction: it follows from how we built or set up the "
    "experiment, so it is no independent evidence.",
    INCONCLUSIVE: "This is no agreement. A difference that the claim rests on is too small "
    "to tell from chance, in our run or in the paper.",
    DIFFERS: "The rule fails at our scale, which is often far smaller than the paper's.",
    MISSED: "An aim of this project is not reached.",
    NOT_COMPARABLE: "The published number is of another quantity, or our data are only a stand-in.",
    NOT_RUN: "No run has these measurements.",
}
AUROC_NOISE = 0.01  # the least difference in AUROC that counts
Values: TypeAlias = Mapping[Any, float] | pd.Series


class Finding(NamedTuple):
    """What a rule made of a run."""

    verdict: str
    numbers: pd.DataFrame  # texts, in some of the columns published, ours and noise


def finding(verdict: str, holds: object, *tables: pd.DataFrame) -> Finding:
    """That verdict if the rule holds, and else its opposite."""
    opposite = MISSED if verdict == MET else DIFFERS
    joined = pd.concat(tables).reindex(columns=["published", "ours", "noise"])
    return Finding(verdict if holds else opposite, joined.dropna(axis=1, how="all").fillna(""))


def at_most(value: Any, bound: Any) -> Any:
    """A comparison in which an exact tie holds, however floating point has rounded it.

    Published values have few digits, and errors are counts, so such ties are common.
    """
    return value <= bound + 1e-9


def numbers(
    what: str, ours: Values | float, pattern: str = ".1%", published: Values | float | None = None
) -> pd.DataFrame:
    """A row for each of our values, beside the published one. A pattern "x%" is in percent."""
    columns = {}
    for name, values in {"ours": ours, "published": published}.items():
        if values is not None:
            each = values if isinstance(values, Mapping | pd.Series) else {"": values}
            columns[name] = {f"{what}, {k}".strip(", "): text(v, pattern) for k, v in each.items()}
    return pd.DataFrame(columns, index=list(columns["ours"]))


def directed(
    run: Measured,
    gains: Callable[[Measured], Values],
    least: Values | float,
    *tables: pd.DataFrame,
    pattern: str | Mapping[str, str] = ".1%",
) -> Finding:
    """Judge differences, each of which the claim says is positive.

    Args:
        run: The measurements.
        gains: Computes the differences, by name.
        least: The noise of each. With several seeds it is two standard errors, if that is more.
        tables: The numbers that they are made from.
        pattern: How to print them.
    """
    gain = pd.Series(gains(run), dtype=float)
    by_seed = []
    for seed in run.seeds:
        with suppress(MissingError):  # further seeds may have run only some of the methods
            by_seed.append(pd.Series(gains(seed)))
    errors = pd.DataFrame(by_seed).sem().fillna(0)
    noise = (2 * errors).clip(lower=pd.Series(least, index=gain.index))
    rows = {}
    for name in gain.index:
        form = pattern if isinstance(pattern, str) else pattern[name]
        rows[name] = {"ours": text(gain[name], f"+{form}"), "noise": f"± {text(noise[name], form)}"}
    verdict = INCONCLUSIVE if at_most(gain, noise).any() else DIRECTION
    return finding(verdict, at_most(-gain, noise).all(), *tables, pd.DataFrame(rows).T)


def text(value: float, pattern: str) -> str:
    """Such as "27.5 %"."""
    return f"{value:{pattern}}".replace("%", "\N{NO-BREAK SPACE}%")
