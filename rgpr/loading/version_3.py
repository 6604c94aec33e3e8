"""From the state in a file of version 3, or of an earlier one, to today's records."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from rgpr.decisions.acceptance import Acceptance
from rgpr.decisions.calibration import Calibration
from rgpr.decisions.coverage import Coverage
from rgpr.decisions.p_values import Group, PValues
from rgpr.decisions.ranks import Table
from rgpr.files.saving import Contents, Saved, decoded
from rgpr.intake.data.inputs import FIRST, Inputs, Nested
from rgpr.intake.data.schema import Schema
from rgpr.intake.network.fingerprint import Fingerprint
from rgpr.likelihoods import LIKELIHOODS, Numbers
from rgpr.loading.version_3_bases import posterior
from rgpr.loading.version_3_taps import residual
from rgpr.loading.versions_1_and_2 import State, from_1, from_2


def contents(
    description: State, tensors: dict[str, Tensor], version: int, networks: Sequence[nn.Module]
) -> Contents:
    """Of a file that was fitted on these networks."""

    def saved(entry: State) -> Saved:
        name, arguments = entry["class"], entry["arguments"]
        state = decoded(entry["state"], tensors)
        if version < 2:
            state = from_1(name, state)
        if version < 3:
            state = from_2(name, state, networks)
        model = Saved(name, arguments, _calibration(state), state["_tuned"])
        if name != "RGPR":
            return _base(model, state)
        base = saved(entry["base"])
        given = {"layers": state["_given_layers"], "variance": state["_given_variance"]}
        state["shapes"] = base.schema and base.schema.shapes
        taps = residual(arguments["taps"], state, isinstance(base.likelihood, Numbers))
        return replace(model, arguments=arguments | given, residual=taps, base=base)

    digests = description["networks"]
    precisions = description.get("precisions", [[[], ""]] * len(digests))
    outputs = decoded(description.get("outputs", [None] * len(digests)), tensors)
    prints = zip(digests, precisions, outputs, strict=True)
    fingerprints = [Fingerprint(exact, rounded, types, y) for exact, (rounded, types), y in prints]
    return Contents(saved(description["model"]), fingerprints, None)


def _base(model: Saved, state: State) -> Saved:
    arguments, noise = model.arguments, state["_noise_std"]
    likelihood = LIKELIHOODS[arguments.get("likelihood", "classification")]
    if "_given_prior" in state:
        prior = state["_given_prior"] or ("evidence" if state["_evidence"] else None)
        arguments = arguments | {"prior_precision": prior}
    return replace(
        model,
        arguments=arguments,
        schema=_schema(state["schema"]),
        likelihood=likelihood if noise is None else Numbers(noise),
        posterior=posterior(model.name, arguments, state),
    )


def _schema(old: State) -> Schema:
    same = {name: old[name] for name in Schema.__match_args__ if old.get(name) is not None}
    schema = Schema(**same, by_position=old.get("positions", 1))
    masks_classes = schema.masks_classes or schema.class_axis is not None
    probe = _probe(schema, *old["call"]) if old.get("call") else None
    return replace(schema, masks_classes=masks_classes, probe=probe)


def _probe(schema: Schema, args: Any, kwargs: Any, types: dict[str, str]) -> Inputs:
    """The made-up inputs for which such a file has its network's outputs."""
    tensors = {}
    for name, kind in types.items():
        shape, dtype = torch.Size([4, *schema.shapes[name]]), getattr(torch, kind)
        steps = torch.arange(shape.numel()).view(shape)
        whole = (steps + 1) % 2 if len(shape) > 1 else torch.ones(4)
        tensors[name] = (steps.double().sin() if dtype.is_floating_point else whole).to(dtype)
    return tensors[FIRST] if args is None else Nested(tensors, tuple(args), kwargs)


def _calibration(state: State) -> Calibration | None:
    old, drawing = state["_calibration"], state["_calibrated_for"]
    if old is None:
        return None
    count = int(old["inputs"])
    coverage = p_values = acceptance = None
    if "nonconformity" in old:
        coverage = Coverage.of(old["nonconformity"], old["classes"], old["owners"], count)
    if "novelty" in old:
        prefixes = [name.removesuffix("centre") for name in old if name.endswith("centre")]
        groups = [_group(old, prefix) for prefix in prefixes]
        p_values = PValues(Table(old["novelty"], old["p_values"]), groups)
    if "strangest" in old:
        acceptance = Acceptance.of(old["confidence"], old["mistakes"], old["strangest"].item())
    by_input = old.get("novelty_by_input")
    return Calibration(count, drawing and tuple(drawing), coverage, p_values, acceptance, by_input)


def _group(old: State, prefix: str) -> Group:
    names = ("centre", "scale", "shift", "scores", "p_values")
    centre, scale, shift, scores, p_values = (old[prefix + name] for name in names)
    return Group(centre, scale, shift, Table(scores, p_values))
