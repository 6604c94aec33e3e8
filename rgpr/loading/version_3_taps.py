"""RGPR's residual in a file of version 3."""

from dataclasses import replace

import torch
from torch import Tensor

from rgpr.extension.detectors import Clusters, Detectors, Direction, Evidence, Fence
from rgpr.extension.noise_scale import NoiseScale
from rgpr.extension.radial import Radial
from rgpr.extension.scales import Combination, Scales
from rgpr.extension.views import Views
from rgpr.formula import Residual
from rgpr.intake.data.padding import Rule
from rgpr.intake.network.hooks import Site
from rgpr.intake.taps.activations import View
from rgpr.intake.taps.plan import Plan, Tap
from rgpr.loading.versions_1_and_2 import State
from rgpr.residual.kernel_sum import KernelSum
from rgpr.residual.spaces import Affine, Raw, Space, Standardized, Whitened
from rgpr.sums.whitening import Whitening

_LARGE_OFFSET = 100  # times a column's spread


def residual(kind: str, state: State, is_regression: bool) -> Residual:
    """`kind` is the `taps` of `RGPR`."""
    term = state["term"]
    taps = [Tap(name, site and Site(*site), View(*view[:8])) for name, site, view in state["taps"]]
    taps = [_with_origin(tap, state) for tap in taps]
    plan = Plan(taps, [Rule(*rule) for rule in state["padding"]], state["indices"], state["head"])
    shares = term["own"].get("shares") if is_regression else None
    if kind != "radial":
        spaces = {name: _space(tensors) for _, name, tensors in term["parts"]}
        return KernelSum(plan, shares, spaces, dict(zip(spaces, term["variances"], strict=True)))
    detectors, names = _detectors(term["parts"], plan), [tap.name for tap in taps]
    combination = Combination.of(detectors, names, _scales(term["own"]))
    noise = state["noise_scale"] and state["noise_scale"][1]
    noise = noise and NoiseScale(**noise | {"power": noise["power"].item()})
    sizes, variance = {name: term["sizes"][name] for name in names}, term["variances"][0]
    return Radial(plan, shares, sizes, detectors, Views({}), combination, variance, noise)


def _space(tensors: State) -> Space:
    if "whitening" in tensors:
        return Whitened(Whitening(tensors["whitening"], tensors["centres"]))
    of_units, of_summary = (
        Affine(tensors[f"{p}scale"], tensors[f"{p}shift"]) if f"{p}scale" in tensors else None
        for p in ("", "summary_")
    )
    return Standardized(of_units, of_summary) if tensors else Raw()


def _detectors(parts: list[tuple[str, str, State]], plan: Plan) -> Detectors:
    distances: dict[str, Direction | Clusters] = {}
    fences, overall, mean = {}, None, None
    for kind, name, own in parts:
        if kind == "Fence":
            fences[name] = Fence(own["scale"], own["shift"])
        elif kind == "WeakLogit":
            mean = own["mean"]
        elif kind == "Neighbourhood":
            distances[name] = Clusters(own["whitening"], own["centres"].T.contiguous())
        elif kind.endswith("Direction"):
            shortest = own["shortest"].item() if own["longest"] > 1 else 0.0
            distances[name] = Direction(Whitening(own["whitening"], own["centres"]), shortest)
            if "overall_centres" in own:
                overall = Whitening(own["overall_whitening"], own["overall_centres"])
    evidence = None if overall is None or mean is None else Evidence(overall, mean)
    return Detectors(distances, fences, evidence, plan.last())


def _scales(own: State) -> Scales:
    z, u, c = (
        Affine(own[f"{name}_weights"], own[f"{name}_shift"]) if f"{name}_shift" in own else None
        for name in "zuc"
    )
    assert z is not None
    assert u is not None
    fence_variance = 3 * own["fence_gain"].item() ** 3
    return Scales(Affine(own["scale"], own["shift"]), z, u, c, own["s"].item(), fence_variance)


def _with_origin(tap: Tap, state: State) -> Tap:
    """A table was read in its own type. One with large offsets now needs an origin for that.

    The tap's stored tensors are moved to that origin in place.
    """
    parts = [own for _, name, own in state["term"]["parts"] if name == tap.name]
    if tap.site or tap.view.sequence or any(own.get("longest", 0) > 1 for own in parts):
        return tap
    origin = _origin(parts)
    shape = state["shapes"].get(tap.name)
    if origin is None or shape != list(origin.shape):
        return tap
    if state["noise_scale"] and state["noise_scale"][0] == tap.name:
        parts.append(state["noise_scale"][1])
    for own in parts:
        for name in own.keys() & {"mean", "centre"}:
            own[name] = own[name] - origin
        if "shift" in own:
            own["shift"] = own["shift"] + own["scale"] * origin
        for name in own.keys() & {"centres", "overall_centres"}:
            own[name] = (
                own[name] - origin.double() @ own[name.replace("centres", "whitening")].double()
            )
    return replace(tap, origin=origin)


def _origin(parts: list[State]) -> Tensor | None:
    for own in reversed(parts):
        if "shift" in own:
            centre, spread = -own["shift"] / own["scale"], 1 / own["scale"]
        elif "whitening" in own:
            inverse = torch.linalg.pinv(own["whitening"].double())
            centre, spread = own["centres"][0].double() @ inverse, inverse.norm(dim=0)
        else:
            continue
        offset = centre.abs() > _LARGE_OFFSET * spread
        return centre.float().where(offset, 0) if offset.any() else None
    return None
