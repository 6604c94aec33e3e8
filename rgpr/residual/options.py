"""Checks of RGPR's arguments."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from rgpr._core.arguments import choice, positive
from rgpr.residual.tuning import TRADE_OFFS
from rgpr.statistics.term import Goal, Term


def checked_layers(layers: Sequence[str] | None) -> list[str] | None:
    """Distinct names, or None for the default taps."""
    if layers is None:
        return None
    names = [layers] if isinstance(layers, str) else list(layers)
    if not names or not all(isinstance(n, str) for n in names) or len(set(names)) < len(names):
        raise ValueError(
            "layers must be None, or distinct names from network.named_modules(), 'input' and "
            f"'features', not {names!r}."
        )
    return names


def checked_variance(variance: Any) -> float | list[float] | str:
    """One σ², several, or "auto"."""
    if isinstance(variance, str):
        return choice("variance", variance, ("auto",))
    if isinstance(variance, Iterable) and getattr(variance, "ndim", 1) > 0:
        return [positive("variance", value, or_zero=True) for value in variance]
    return positive("variance", variance, or_zero=True)


def checked_goal(
    term: Term,
    objective: str | None,
    trade_off: float | None,
    tolerance: float | None,
    outliers: bool,
) -> Goal:
    """The arguments of `tune`, if they go with each other and with the term."""
    default = term.default_objective(objective, outliers, tolerance)
    name = choice("objective", default if objective is None else objective, TRADE_OFFS)
    if name not in term.family.OBJECTIVES:
        raise ValueError(
            "Without exclusive classes, as in a regression, the objective must be 'nll'."
        )
    if name == "nll" and outliers:
        raise ValueError("objective='nll' uses no outliers: leave them out.")
    if tolerance is not None:
        positive("nll_tolerance", tolerance, or_zero=True)
    weight = TRADE_OFFS[name] if trade_off is None else trade_off
    return Goal(name, positive("trade_off", weight, or_zero=True), tolerance)
