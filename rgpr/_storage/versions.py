"""Bringing the state in an older file up to date, so that it predicts as it always did."""

from __future__ import annotations

from typing import Any

import torch

from rgpr._core.constants import Constants

VERSION = 3

_ADDED_IN_2: dict[str, dict[str, Any]] = {
    "LastLayerLaplace": {
        "_output_units": None,
        "_column_units": None,
        "temperature": 1.0,
        "_isotropic": False,
    },
    "SWAG": {"_others": {}, "_still": []},
    "RGPR": {"_shares": None, "_scales": None, "padding": [], "indices": [], "head": None},
}


def upgraded(name: str, state: dict[str, Any], version: int) -> dict[str, Any]:
    """The state of a model of the class `name`, as the current version has it."""
    for step in (_from_1, _from_2)[version - 1 :]:
        state = step(name, state)
    return state


def _from_1(name: str, state: dict[str, Any]) -> dict[str, Any]:
    """Version 1 knew one input tensor, taps with channels on the second axis, and no units."""
    state = {"_tuned": False, "_calibration": None} | _ADDED_IN_2.get(name, {}) | state
    if name == "RGPR":
        sites = state.pop("sites")
        return state | {"taps": [[tap, site, []] for tap, site in sites.items()]}
    shape, outputs = state.pop("_input_shape"), state.pop("_output_size")
    shapes = {} if shape is None else {"input": shape}
    state["schema"] = {"shapes": shapes, "outputs": outputs, "legacy": True}
    if "_head" in state:
        state["_head"] = [state["_head"], 0, "input"]
    if name == "SVDKL":
        state["_layout"]["units"] = torch.ones_like(state["_layout"]["spread"])
    if name == "BNO":
        state["_layout"]["units"] = torch.ones_like(state["_layout"]["inducing"][0])
    if name.endswith("Laplace"):
        state["_curvature_noise"] = state["_noise_std"]
    return state


def _from_2(name: str, state: dict[str, Any]) -> dict[str, Any]:
    """Version 2 took training rows for inducing points, and asinh z drove every radial variance."""
    state = state | {"_calibrated_for": None, "_evidence": False}
    state["_holds_rows"] = name in ("BNO", "SVGP", "ConvGP", "GPDNN")
    if scales := state.get("_scales"):
        weights, shift = scales["z_weights"], scales["z_shift"]
        driver = {"u_weights": weights, "u_shift": shift, "s": torch.ones_like(shift)}
        state["_scales"] = Constants(scales | driver)
    return state
