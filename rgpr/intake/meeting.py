"""What the first batch shows of a network, and the networks that are refused for it."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rgpr.intake.data.inputs import Inputs, Nested, replaced
from rgpr.intake.network.frozen import place_of
from rgpr.intake.network.running import forward, looks_up_tokens, on_few_rows
from rgpr.intake.network.trace import Trace
from rgpr.likelihoods import Classes, Likelihood
from rgpr.precision import EXACT, double

_PROBLEM_TYPES = {"multi_label_classification": "multilabel", "regression": "regression"}
_MOST_OUTPUTS = 25_000  # A vocabulary has more, and would take many GB.
_TRIALS = 27  # So many combinations of types are tried for the integer inputs.


def declared_likelihood(network: object) -> str:
    """The likelihood that a model from `transformers` names, and otherwise "classification"."""
    problem = getattr(getattr(network, "config", None), "problem_type", None)
    return _PROBLEM_TYPES.get(str(problem), "classification")


def output_facts(
    network: nn.Module, traced: Trace, likelihood: Likelihood, *, for_fit: bool
) -> dict[str, Any]:
    """The schema's fields on the outputs. Only `rgpr.fit` takes classes at many positions."""
    shape = list(traced.outputs.shape)
    if likelihood.class_count(1):
        _require_logits(traced)
    output_shape, axis = likelihood.layout(shape, traced.class_axis())
    outputs = traced.outputs[0].numel() if axis is None else shape[axis]
    exclusive = isinstance(likelihood, Classes)
    if exclusive and declared_likelihood(network) != likelihood.NAME:
        raise ValueError(
            f"The network's config.problem_type says that it has no exclusive classes. "
            f"Pass likelihood={declared_likelihood(network)!r}, or set that to None if it is wrong."
        )
    if axis is not None and not for_fit:
        raise ValueError(
            f"The network returned shape {tuple(shape)}, with classes at many positions. Use "
            "rgpr.fit for that, or pool its output to (rows, outputs)."
        )
    if outputs > _MOST_OUTPUTS and for_fit:
        raise ValueError(
            f"The network has {outputs:,} outputs, and rgpr.fit is limited to "
            f"{_MOST_OUTPUTS:,}. For a language model, pass its encoder with likelihood=None."
        )
    return {
        "outputs": outputs,
        "output_shape": output_shape,
        "class_axis": axis,
        "masks_classes": exclusive and (traced.head is None or axis is not None),
        "one_row": shape[0] == 1,
    }


def call_facts(x: Inputs) -> dict[str, Any]:
    """The schema's fields on how the inputs are passed."""
    if not isinstance(x, Nested) or not x.args:
        return {}
    items = x.args[0] if isinstance(x.args[0], tuple) else x.args
    return {"whole_dict": isinstance(x.args[0], dict), "by_position": len(items)}


def _require_logits(traced: Trace) -> None:
    ending, axis = " ".join(traced.ending()), traced.class_axis()
    out = EXACT(traced.outputs)
    out = out.reshape(len(out), -1) if axis is None else out.movedim(axis, -1).flatten(0, -2)
    normalised = {
        "log-softmax": "softmax" in ending and (out.logsumexp(1).abs() < 0.05).all(),
        "softmax": "softmax" in ending and (out >= 0).all() and (out.sum(1) < 1.05).all(),
        "sigmoid": "sigmoid" in ending and (out >= 0).all() and (out <= 1).all(),
    }
    for name, found in normalised.items():
        if found:
            raise ValueError(
                f"The network ends in {name}, but logits are needed: "
                "pass it without that last step."
            )


def require_repeatable(traced: Trace, *, allow_dropout: bool) -> None:
    """Refuse layers that make a row's outputs random, or dependent on the other rows."""
    active = " ".join(step.operation for step in traced.steps if step.ignores_eval)
    if "dropout" in active and not allow_dropout:
        raise ValueError(
            "The network has dropout that stays on in eval mode. Pass it training=self.training, "
            "or use MCDropout."
        )
    if "batch_norm" in active:
        raise ValueError(
            "The network has BatchNorm without running statistics, so each row would depend on "
            "its batch. Train it with track_running_stats=True."
        )


def casts_taken(networks: Sequence[nn.Module], x: Inputs, names: list[str]) -> dict[str, str]:
    """How to convert these integer inputs. It tries a few rows, with the fewest changes first."""
    if not networks:
        return dict.fromkeys(names, "float")
    choices = itertools.product(("own", "float", "long"), repeat=min(len(names), 6))
    errors: list[Exception] = []
    for kinds in sorted(choices, key=lambda kinds: -kinds.count("own"))[:_TRIALS]:
        casts = dict.fromkeys(names, "own") | dict(zip(names, kinds, strict=False))
        rows = cast(networks, x[:2], casts)
        try:
            found = [on_few_rows(partial(forward, network), rows) for network in networks]
        except ValueError as error:
            errors.append(error)
            continue
        if all(outputs.is_floating_point() for outputs in found):
            return casts
    # The network's complaint about floats is the telling one, unless it looks its inputs up.
    if len(errors) > 1 and not any(map(looks_up_tokens, networks)):
        raise errors[1]
    raise errors[0] if errors else TypeError("The network returns integers.")


def cast(networks: Sequence[nn.Module], x: Inputs, casts: dict[str, str]) -> Inputs:
    """With each of these inputs as "float", as "long", or in its "own" type."""

    def convert(name: str, tensor: Tensor) -> Tensor:
        if casts.get(name) == "float":
            wide = not networks or place_of(networks[0]).dtype == torch.float64
            return double(tensor) if wide else tensor.float()
        return tensor.long() if casts.get(name) == "long" else tensor

    return replaced(x, convert)
