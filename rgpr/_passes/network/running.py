"""Running our copy of a user's network."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rgpr._core.context import callers_device
from rgpr._passes.data import nested
from rgpr._passes.data.nested import Inputs, Nested
from rgpr._passes.data.schema import Signature
from rgpr._passes.network.copies import sharing
from rgpr._passes.network.frozen import placement, require_module
from rgpr._passes.network.hooks import ACTIVE, Site, Watching
from rgpr._passes.network.results import outputs_in
from rgpr._passes.network.steps import RECURRENT

T = TypeVar("T")
_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_COMPLAINTS = (RuntimeError, ValueError, IndexError, TypeError, AttributeError, AssertionError)


class TapError(ValueError):
    """Raised from a hook, and so to be passed on as it is."""


def unwrapped(network: nn.Module) -> nn.Module:
    """What runs of a data-parallel network: its replicas would run in threads of their own."""
    return require_module(network.module) if isinstance(network, _PARALLEL) else network


def signature(network: nn.Module) -> Signature:
    """What the network's `forward` takes."""
    return Signature.of(unwrapped(network).forward)


def prepare(network: nn.Module, x: Inputs) -> Inputs:
    """A copy of `x` on the network's device and in its precision, for in-place layers to spoil."""
    device, dtype = placement(network)
    return nested.mapped(
        x, lambda _, t: t.to(device, dtype if t.is_floating_point() else t.dtype, copy=True)
    )


def forward(network: nn.Module, x: Inputs, weights: dict[str, Tensor] | None = None) -> Tensor:
    """The network's outputs as (n, outputs), with `weights` standing in for its own if given."""
    return call(sharing(network, weights) if weights else network, prepare(network, x))


def call(network: nn.Module, x: Inputs) -> Tensor:
    """`forward` for inputs that are already prepared."""
    return as_matrix(call_for_any_shape(network, x))


def as_matrix(outputs: Tensor) -> Tensor:
    """All outputs of a row side by side."""
    return outputs if outputs.ndim == 2 else outputs.reshape(outputs.shape[0], -1)


def call_for_any_shape(network: nn.Module, x: Inputs) -> Tensor:
    """The outputs as the network shapes them, with the rows first."""
    args, kwargs = nested.arguments(x) if isinstance(x, Nested) else ((x,), {})
    own = getattr(network, "_rgpr", None)
    adapted = own is not None and own.recurrent and not torch.compiler.is_compiling()
    try:
        with callers_device(), _ForAccelerators() if adapted else nullcontext():
            result = unwrapped(network)(*args, **kwargs)
    except _COMPLAINTS as error:
        if isinstance(error, TapError | torch.OutOfMemoryError):
            raise
        problem = f"The network cannot take {nested.describe(x)} ({error})."
        raise ValueError(f"{problem} {_remedy(network, x)}") from error
    outputs = outputs_in(result, nested.rows(x))
    for watcher in ACTIVE.watchers:
        if own is not None and watcher.key == own.key:
            watcher.finish_pass(as_matrix(outputs))
    return outputs


def features_and_outputs(network: nn.Module, head: Site, x: Inputs) -> tuple[Tensor, Tensor]:
    """One forward pass: what the linear layer at `head` reads, (n, features), and the outputs."""
    seen: dict[int, Tensor] = {}
    with Watching(network, [head.place], lambda at, h: seen.update({at.call: h})):
        outputs = forward(network, x)
    features = seen.get(head.call, seen[max(seen)])
    return features if features.ndim == 2 else features.reshape(outputs.shape[0], -1), outputs


def on_few_rows(run: Callable[[Inputs], T], x: Inputs) -> T:
    """Run two rows, or one if the network takes no more. If both fail, raise the first error."""
    try:
        return run(nested.repeated(x, 2))
    except ValueError as error:
        try:
            return run(x[:1])
        except ValueError:
            raise error from error.__cause__


def require_finite_weights(network: nn.Module) -> None:
    """Rule out broken weights as the cause of outputs that are not finite."""
    for name, tensor in chain(network.named_parameters(), network.named_buffers()):
        if tensor.isnan().any() or (isinstance(tensor, nn.Parameter) and tensor.isinf().any()):
            raise ValueError(f"The network's {name} holds NaN or inf: load or train it again.")


class _ForAccelerators(TorchFunctionMode):
    """Meets two demands that recurrent layers make on a GPU, without changing any result."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "_pack_padded_sequence":  # whose lengths must be on the CPU
            args = (args[0], args[1].cpu(), *args[2:])
        elif name in RECURRENT and torch.is_grad_enabled():
            # cuDNN has no backward pass in eval mode, which is train mode without dropout.
            rate = next(i for i, value in enumerate(args) if isinstance(value, float))
            args = args if args[rate + 1] else (*args[:rate], 0.0, True, *args[rate + 2 :])
        return func(*args, **(kwargs or {}))


def _remedy(network: nn.Module, x: Inputs) -> str:
    takes, first = signature(network).positional, x.args[:1] if isinstance(x, Nested) else ()
    if isinstance(x, Nested) and len(x.args) > 1:
        names = ", ".join(takes[: len(x.args)])
        return f"They went by position to {names}: to choose their places, pass them as a dict."
    if first and not isinstance(first[0], str):
        return (
            f"Its forward() takes one argument, {takes[0]}, and got them all in that. "
            "Cannot tell which of the keys or items it wants: pass that one alone."
        )
    remedy = "Pass the shape it was trained on, with rows as the first dimension."
    if any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in network.modules()):
        remedy += " Token ids must be integers from its own tokenizer, with truncation=True."
    return f"{remedy} If its forward() takes a dict, annotate that argument as one."
