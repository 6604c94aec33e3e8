"""Checks of RGPR's arguments."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from rgpr._core.arguments import choice, positive
from rgpr.residual.tuning import TRADE_OFFS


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


def per_tap(variance: float | list[float], names: list[str], *, radial: bool) -> Tensor:
    """Each tap's σ²; for radial taps, the one that they share."""
    if radial and isinstance(variance, list) and len(variance) > 1:
        raise ValueError("Radial taps share one σ²: give variance as one number.")
    size = 1 if radial else len(names)
    values = variance if isinstance(variance, list) else [variance] * size
    if len(values) != size:
        raise ValueError(
            f"variance has {len(values)} numbers for the {len(names)} taps {names}: give one "
            "number, or one per tap."
        )
    return torch.tensor(values, dtype=torch.float64)


def checked_objective(
    objective: str | None,
    trade_off: float | None,
    tolerance: float | None,
    *,
    outliers: bool,
    regression: bool,
    radial: bool,
) -> tuple[str, float]:
    """The objective's name and its λ, if they go with the rest of a call of `tune`."""
    if radial and (outliers or objective not in (None, "nll") or tolerance is None):
        raise ValueError(
            "Radial taps take the largest σ² within nll_tolerance, and use no outliers and no "
            "objective: call tune(validation)."
        )
    default = "nll" if regression or radial else "entropy"
    name = choice("objective", default if objective is None else objective, TRADE_OFFS)
    if regression and name != "nll":
        raise ValueError("A regression is tuned by objective='nll', on a base fitted to data.")
    if name == "nll" and outliers:
        raise ValueError("objective='nll' uses no outliers: leave them out.")
    if tolerance is not None:
        positive("nll_tolerance", tolerance, or_zero=True)
    weight = TRADE_OFFS[name] if trade_off is None else trade_off
    return name, positive("trade_off", weight, or_zero=True)
