"""Running a network, and finding the outputs in whatever it returns."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rgpr.intake.data import inputs
from rgpr.intake.data.inputs import NO_GRAPHS, Inputs, Nested
from rgpr.intake.data.signature import Signature
from rgpr.intake.network.frozen import place_of, unwrapped
from rgpr.intake.network.hooks import WATCHERS
from rgpr.torch_settings import callers_device

T = TypeVar("T")
RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_COMPLAINTS = (RuntimeError, ValueError, IndexError, TypeError, AttributeError, AssertionError)


class TapError(ValueError):
    """It is raised from one of our hooks, and so is no complaint of the network's."""


def prepared(network: nn.Module, x: Inputs) -> Inputs:
    """A copy of `x` on the network's device and in its precision, for in-place layers to spoil."""
    dtype, device = place_of(network)
    return inputs.replaced(
        x, lambda _, t: t.to(device, dtype if t.is_floating_point() else t.dtype, copy=True)
    )


def forward(network: nn.Module, x: Inputs) -> Tensor:
    """The network's outputs as (n, outputs)."""
    return call(network, prepared(network, x)).reshape(inputs.row_count(x), -1)


def call(network: nn.Module, x: Inputs) -> Tensor:
    """The outputs for prepared inputs, as the network shapes them, with the rows first."""
    args, kwargs = x.filled((x.args, x.kwargs)) if isinstance(x, Nested) else ((x,), {})
    notes = getattr(network, "rgpr_notes", None)
    recurrent = notes is not None and notes.recurrent and not torch.compiler.is_compiling()
    try:
        with callers_device(), _RecurrentOnGpus() if recurrent else nullcontext():
            result = unwrapped(network)(*args, **kwargs)
    except _COMPLAINTS as error:
        if isinstance(error, TapError | torch.OutOfMemoryError):
            raise
        problem = f"The network cannot take {inputs.describe(x)} ({error})."
        raise ValueError(f"{problem} {_remedy(network, x)}") from error
    outputs = result if isinstance(result, Tensor) else _logits_in(result)
    rows = inputs.row_count(x)
    if outputs.shape[:1] != (rows,):
        if rows > 1:
            raise ValueError(
                f"The network returned shape {tuple(outputs.shape)} for {rows} rows. Its first "
                f"axis must have one entry for each row. {NO_GRAPHS}"
            )
        outputs = outputs[None]  # The network has squeezed its one row away.
    for watcher in WATCHERS.active:
        if notes is not None and watcher.key == notes.key:
            watcher.end_pass(outputs)
    return outputs


def on_few_rows(run: Callable[[Inputs], T], x: Inputs) -> T:
    """Run two rows, or one if the network takes no more. If both fail, raise the first error."""
    try:
        return run(inputs.repeated(x, 2))
    except ValueError as error:
        try:
            return run(x[:1])
        except ValueError:
            raise error from error.__cause__


def looks_up_tokens(network: nn.Module) -> bool:
    """Whether it has an embedding."""
    return any(isinstance(each, nn.Embedding | nn.EmbeddingBag) for each in network.modules())


def _logits_in(result: Any) -> Tensor:
    found = result
    if isinstance(found, Mapping):  # The segmenters of torchvision call them "out".
        found = found.get("logits", found.get("out", found))
    found = getattr(found, "logits", found)
    if isinstance(found, tuple | list) and found:
        found = found[0]
    if not isinstance(found, Tensor):
        raise TypeError(
            f"The network returned a {type(result).__name__} without logits. It must return a "
            "tensor, a tuple that starts with one, or an object with .logits. An encoder alone "
            "needs a head, or rgpr.fit with likelihood=None."
        )
    return found


def _remedy(network: nn.Module, x: Inputs) -> str:
    takes = Signature.of(unwrapped(network).forward).positional
    args = x.args if isinstance(x, Nested) else ()
    if len(args) > 1:
        names = ", ".join(takes[: len(args)])
        return f"They went by position to {names}: to choose their places, pass them as a dict."
    if args and not isinstance(args[0], str):
        return (
            f"Its forward() takes one argument, {takes[0]}, and got them all in that. "
            "Cannot tell which of the keys or items it wants: pass that one alone."
        )
    remedy = "Pass the shape it was trained on, with rows as the first dimension."
    if looks_up_tokens(network):
        remedy += " Token ids must be integers from its own tokenizer, with truncation=True."
    return f"{remedy} If its forward() takes a dict, annotate that argument as one."


class _RecurrentOnGpus(TorchFunctionMode):
    """Meets two demands that recurrent layers make on a GPU, without changing any result."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "_pack_padded_sequence":  # Its lengths must be on the CPU.
            args = (args[0], args[1].cpu(), *args[2:])
        elif name in RECURRENT and torch.is_grad_enabled():
            # cuDNN has no backward pass in eval mode, which is train mode without dropout.
            rate = next(i for i, value in enumerate(args) if isinstance(value, float))
            if not args[rate + 1]:
                args = (*args[:rate], 0.0, True, *args[rate + 2 :])
        return func(*args, **(kwargs or {}))


def pool(encoder: nn.Module) -> None:
    """Make our copy of an encoder return one vector of features for each row."""
    names = list(inspect.signature(encoder.forward).parameters)
    encoder.register_forward_hook(partial(_pooled, names), with_kwargs=True)


def _pooled(names: list[str], _: nn.Module, args: Any, kwargs: Any, result: Any) -> Any:
    """A text's mean over its real tokens, a model's own pooled output, or a feature map's mean."""
    given = {name: args[i] for i, name in enumerate(names[: len(args)])} | kwargs
    states = getattr(result, "last_hidden_state", None)
    if states is not None and given.get("input_ids") is not None:
        mask = given.get("attention_mask")
        real = torch.ones_like(states[..., :1]) if mask is None else mask[..., None].to(states)
        return (states * real).sum(dim=1) / real.sum(dim=1).clamp(min=1)
    if getattr(result, "pooler_output", None) is not None:
        result = result.pooler_output
    elif states is not None:
        result = states.mean(dim=1) if states.ndim == 3 else states
    return result.flatten(2).mean(dim=2) if getattr(result, "ndim", 0) > 3 else result
