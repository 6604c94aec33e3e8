"""Bringing the state in an older file up to date, so that it predicts as it always did."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rgpr._core.constants import Constants
from rgpr.decisions import conformal

VERSION = 3
State = dict[str, Any]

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


def upgraded(name: str, state: State, version: int, networks: Sequence[nn.Module]) -> State:
    """The state of a model of the class `name` on these networks, as the current version has it."""
    state = _from_1(name, state) if version < 2 else state
    state = _from_2(name, state, networks) if version < 3 else state
    return _without_gaps(state)


def _without_gaps(state: State) -> State:
    """Release 0.2 noted which inputs may hold NaN. That is now tried on the rows that have some."""
    state.get("schema", {}).pop("gaps", None)
    for _, _, view in state.get("taps", ()):
        del view[8:]
    return state


def _from_1(name: str, state: State) -> State:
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


def _from_2(name: str, state: State, networks: Sequence[nn.Module]) -> State:
    """Version 2 took training rows for inducing points, and had no statistics of their own."""
    state = state | {"_calibrated_for": None, "_evidence": False, "_merged": False, "_bias": None}
    state["_holds_rows"] = name in ("BNO", "SVGP", "ConvGP", "GPDNN")
    if (old := state["_calibration"]) is not None:
        rows = torch.arange(len(old["misfit"]))  # each input had one score, and all were one group
        scores = {"inputs": torch.tensor(float(len(rows)), dtype=torch.float64)}
        scores |= conformal.of_nonconformity(old["misfit"], 0 * rows, rows)
        if "novelty" in old:
            scores |= conformal.of_novelty(old["novelty"], rows)
            scores["novelty_by_input"] = old["novelty"]
        state["_calibration"] = Constants(scores)
    if name == "RGPR":
        return state | {"term": _term(state), "noise_scale": None}
    schema = state["schema"] = state["schema"] | {"rows_compared": True}
    state["_masks_by_position"] = not schema.pop("legacy")
    if not state["_masks_by_position"]:  # in version 1 only a network with embeddings got integers
        modules = (module for network in networks for module in network.modules())
        own = any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in modules)
        schema["casts"] = {f"input torch.{kind}": "own" if own else "float" for kind in _WHOLE}
    return state


def _term(state: State) -> State:
    """A version-2 RGPR's constants, as the parts of its term."""
    own = {} if state["_shares"] is None else {"shares": state["_shares"]}
    taps = {tap[0]: dict(each) for tap, each in zip(state["taps"], state["constants"], strict=True)}
    for tensors in taps.values():  # centres are now stored whitened
        for prefix in ("", "overall_"):
            if f"{prefix}centres" in tensors:
                tensors[f"{prefix}centres"] = (
                    tensors[f"{prefix}centres"] @ tensors[f"{prefix}whitening"]
                )
    term = {"variances": state["_variances"].tolist(), "sizes": {}, "own": own}
    if state["_scales"] is not None:
        return term | _radial(taps, own | dict(state["_scales"]))
    kinds = (
        "Whitened" if "whitening" in t else "Standardized" if t else "Raw" for t in taps.values()
    )
    return term | {"parts": [[kind, *tap] for kind, tap in zip(kinds, taps.items(), strict=True)]}


def _radial(taps: dict[str, dict[str, Tensor]], scales: dict[str, Tensor]) -> State:
    """There asinh z drove the variance, and the relative distance was the third evidence."""
    one, parts, classes = torch.ones(1).double(), [], "c_weights" in scales
    scales |= {"u_weights": scales["z_weights"], "u_shift": scales["z_shift"], "s": one}
    if classes:
        scales["c_weights"] = scales["c_weights"][[2, 0, 1, 3]]
    evidence: list[Any] = []
    for name, old in taps.items():
        last = classes and "overall_centres" in old
        if "whitening" in old:
            wanted = ["centres", "whitening", *["overall_centres", "overall_whitening"] * last]
            least = old["least_length"] * one  # or 0, for a summary that is taken as it is
            bounds = {"shortest": least, "longest": 3e38 * one} if least else {}
            tensors = {"shortest": one, "longest": one} | bounds | {key: old[key] for key in wanted}
            parts.append(["RelativeDirection" if last else "Direction", name, tensors])
        if "fence_scale" in old:
            parts.append(
                ["Fence", name, {"scale": old["fence_scale"], "shift": old["fence_shift"]}]
            )
        if last:
            mean = -old["fence_shift"] / old["fence_scale"]
            evidence = [["WeakLogit", name, {"mean": mean}], ["Odds", name, {}]]
    sizes = {name: int(old["size"]) for name, old in taps.items()}
    return {"parts": parts + evidence, "own": scales, "sizes": sizes}
