"""Bringing the state in a file of version 1 or 2 to that of version 3."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from rgpr.decisions.ranks import Table
from rgpr.intake.network.running import looks_up_tokens

State: TypeAlias = dict[str, Any]
_ADDED_IN_2: dict[str, State] = {
    "LastLayerLaplace": {
        "_output_units": None,
        "_column_units": None,
        "temperature": 1.0,
        "_isotropic": False,
    },
    "SWAG": {"_others": {}, "_still": []},
    "RGPR": {"_shares": None, "_scales": None, "padding": [], "indices": [], "head": None},
}
_WHOLE = ("bool", "uint8", "int8", "int16", "int32", "int64")  # torch's types


def from_1(name: str, state: State) -> State:
    """Version 1 knew one input tensor, taps with channels on the second axis, and no units."""
    state = {"_tuned": False, "_calibration": None} | _ADDED_IN_2.get(name, {}) | state
    if name == "RGPR":
        return state | {"taps": [[tap, site, []] for tap, site in state["sites"].items()]}
    shapes = {} if state["_input_shape"] is None else {"input": state["_input_shape"]}
    state["schema"] = {"shapes": shapes, "outputs": state["_output_size"], "legacy": True}
    if "_head" in state:
        state["_head"] = [state["_head"], 0, "input"]
    if name == "SVDKL":
        state["_layout"]["units"] = torch.ones_like(state["_layout"]["spread"])
    if name == "BNO":
        state["_layout"]["units"] = torch.ones_like(state["_layout"]["inducing"][0])
    if name.endswith("Laplace"):
        state["_curvature_noise"] = state["_noise_std"]
    return state


def from_2(name: str, state: State, networks: Sequence[nn.Module]) -> State:
    """Version 2 took training rows for inducing points, and had one score for each input."""
    state = state | {"_calibrated_for": None, "_evidence": False, "_merged": False, "_bias": None}
    state["_holds_rows"] = True
    if state["_calibration"] is not None:
        state["_calibration"] = _calibration(state["_calibration"])
    if name == "RGPR":
        return state | {"term": _term(state), "noise_scale": None}
    schema = state["schema"] = state["schema"] | {"rows_compared": True}
    state["_masks_by_position"] = not schema["legacy"]
    if schema["legacy"]:  # In version 1, only a network with embeddings got integers.
        cast = "own" if any(map(looks_up_tokens, networks)) else "float"
        schema["casts"] = {f"input torch.{kind}": cast for kind in _WHOLE}
    return state


def _calibration(old: dict[str, Tensor]) -> State:
    rows = torch.arange(len(old["misfit"]))
    found = {
        "inputs": len(rows),
        "nonconformity": old["misfit"],
        "classes": 0 * rows,
        "owners": rows,
    }
    if "novelty" in old:
        table = Table.of(old["novelty"], rows)
        found |= {"novelty": table.scores, "p_values": table.p_values}
        found["novelty_by_input"] = old["novelty"]
    return found


def _term(state: State) -> State:
    own = {} if state["_shares"] is None else {"shares": state["_shares"]}
    taps = {tap[0]: each for tap, each in zip(state["taps"], state["constants"], strict=True)}
    for tensors in taps.values():  # Centres were not yet stored whitened.
        for prefix in ("", "overall_"):
            if f"{prefix}centres" in tensors:
                centres = tensors[f"{prefix}centres"]
                tensors[f"{prefix}centres"] = centres @ tensors[f"{prefix}whitening"]
    term = {"variances": state["_variances"].tolist(), "own": own}
    if state["_scales"] is not None:
        return term | _radial(taps, own | state["_scales"])
    return term | {"parts": [["Space", name, tensors] for name, tensors in taps.items()]}


def _radial(taps: dict[str, dict[str, Tensor]], scales: dict[str, Tensor]) -> State:
    """There asinh z drove the variance, and the relative distance was the third evidence."""
    one, has_classes = torch.ones(1).double(), "c_weights" in scales
    scales |= {"u_weights": scales["z_weights"], "u_shift": scales["z_shift"], "s": one}
    if has_classes:
        scales["c_weights"] = scales["c_weights"][[2, 0, 1, 3]]
    parts = []
    for name, old in taps.items():
        if "whitening" in old:
            least = old["least_length"] * one  # It was 0 for a summary that is taken as it is.
            bounds = {"shortest": least, "longest": 3e38 * one if least else least}
            parts.append(["Direction", name, old | bounds])
        if "fence_scale" in old:
            fence = {"scale": old["fence_scale"], "shift": old["fence_shift"]}
            parts.append(["Fence", name, fence])
        if has_classes and "overall_centres" in old:
            parts.append(["WeakLogit", name, {"mean": -old["fence_shift"] / old["fence_scale"]}])
    sizes = {name: int(old["size"]) for name, old in taps.items()}
    return {"parts": parts, "own": scales, "sizes": sizes}
