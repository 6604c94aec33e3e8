"""From whatever a network returns to a tensor of outputs."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rgpr._passes.data.binding import NO_GRAPHS

_MASKED, _ORDINARY = -1e4, 1e3  # a logit this low, in a row whose largest is within this of zero


def outputs_in(result: Any, n: int) -> Tensor:
    """The logits or regression outputs, with the n rows first."""
    if not isinstance(result, Tensor):
        kind = type(result).__name__
        if isinstance(result, Mapping):  # torchvision's segmenters call them "out"
            result = next((result[key] for key in ("logits", "out") if key in result), result)
        result = getattr(result, "logits", result)
        result = result[0] if isinstance(result, tuple | list) and result else result
        if not isinstance(result, Tensor):
            raise TypeError(
                f"The network returned a {kind} without logits. It must return a tensor, a tuple "
                "that starts with one, or an object with .logits. An encoder alone needs a head, "
                "or rgpr.fit with likelihood=None."
            )
    if result.shape[:1] == (n,):
        return result
    if n > 1:
        raise ValueError(
            f"The network returned shape {tuple(result.shape)} for {n} rows. Its first axis must "
            f"have one entry for each row. {NO_GRAPHS}"
        )
    return result[None]  # the network has squeezed its one row away


def with_masked_classes_raised(logits: Tensor) -> Tensor:
    """A class that is ruled out by −inf or a huge negative number gets a merely very low logit.

    Its probability stays next to nothing, and the means and spreads of the logits keep a meaning.
    """
    masked = (logits <= _MASKED) & (logits.amax(dim=1, keepdim=True).abs() < _ORDINARY)
    return logits.where(~masked, logits.masked_fill(masked, torch.inf).amin(1, keepdim=True) - 30)


def pool(encoder: nn.Module) -> None:
    """Make our copy of an encoder return one vector of features for each row."""
    names = list(inspect.signature(encoder.forward).parameters)
    encoder.register_forward_hook(partial(_pooled, names), with_kwargs=True)


def _pooled(names: list[str], _: nn.Module, args: Any, kwargs: Any, result: Any) -> Any:
    """A text's mean over its real tokens, a model's own pooled output, or a feature map's mean."""
    given = {name: args[i] for i, name in enumerate(names[: len(args)])} | kwargs
    states = getattr(result, "last_hidden_state", None)
    if states is not None and given.get("input_ids") is not None:
        real = given.get("attention_mask")
        real = torch.ones_like(states[..., :1]) if real is None else real[..., None].to(states)
        return (states * real).sum(dim=1) / real.sum(dim=1).clamp(min=1)
    if states is not None:
        own = getattr(result, "pooler_output", None)
        result = own if own is not None else states.mean(dim=1) if states.ndim == 3 else states
    return result.flatten(2).mean(dim=2) if getattr(result, "ndim", 0) > 3 else result
