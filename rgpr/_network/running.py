"""Running a user's network, and leaving it as it was."""

from __future__ import annotations

import re
from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from rgpr._core import progress
from rgpr._data import nested
from rgpr._data.nested import Inputs, Nested
from rgpr._data.schema import Signature
from rgpr._network.copies import sharing
from rgpr._network.hooks import ACTIVE, Site, Watching

_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_REMEDIES = {  # by what the network's own error says
    r"index out of range in self": "A token id lies outside its vocabulary, or a sequence is "
    "longer than its positions: use the network's own tokenizer, with truncation=True.",
    r"'indices'|LongTensor": "It wants token ids, which must be integers.",
    r"shape|size|dimension|channels|\dD|elements": "Pass the shape it was trained on, with rows as "
    "the first dimension.",
}


class TapError(ValueError):
    """Raised from a hook, and so to be passed on as it is."""


def require_module(network: object) -> nn.Module:
    """Return `network` if it is a module that takes hooks."""
    if not isinstance(network, nn.Module):
        raise TypeError(f"The network must be a torch.nn.Module, not {type(network).__name__}.")
    if any(isinstance(module, torch.jit.ScriptModule) for module in network.modules()):
        raise TypeError("TorchScript modules take no hooks: pass the original torch.nn.Module.")
    return getattr(network, "_orig_mod", network)  # see through torch.compile


def unwrapped(network: nn.Module) -> nn.Module:
    """What runs of a data-parallel network: its replicas would run in threads of their own."""
    return require_module(network.module) if isinstance(network, _PARALLEL) else network


def signature(network: nn.Module) -> Signature:
    """What the network's `forward` takes."""
    return Signature.of(unwrapped(network).forward)


def all_modules(network: nn.Module) -> list[nn.Module]:
    """`network.modules()` at a fifth of the cost, in another order."""
    found, seen = [network], {id(network)}
    for module in found:
        for child in module._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def placement(network: nn.Module) -> tuple[torch.device, torch.dtype]:
    """The device and type of the network's first floating-point tensor."""
    first = _first_parameter(network)
    for tensor in (first,) if first is not None else network.buffers():
        if tensor.is_floating_point():
            return tensor.device, tensor.dtype
    return torch.device("cpu"), torch.get_default_dtype()


def _first_parameter(module: nn.Module) -> Tensor | None:
    for parameter in module._parameters.values():
        if parameter is not None and parameter.is_floating_point():
            return parameter
    for child in module._modules.values():
        if child is not None and (parameter := _first_parameter(child)) is not None:  # type: ignore[assignment]
            return parameter
    return None


def prepare(network: nn.Module, x: Inputs) -> Inputs:
    """A copy of `x` on the network's device and in its precision, for in-place layers to spoil."""
    device, dtype = placement(network)

    def convert(name: str, tensor: Tensor) -> Tensor:
        if tensor.is_floating_point():
            return tensor.to(device, dtype, copy=True)
        # Packing a sequence needs its lengths where they are.
        return tensor.to(tensor.device if nested.is_length(name) else device, copy=True)

    return nested.mapped(x, convert)


def forward(network: nn.Module, x: Inputs, weights: dict[str, Tensor] | None = None) -> Tensor:
    """The network's outputs as (n, outputs), with `weights` standing in for its own if given."""
    return call(sharing(network, weights) if weights else network, prepare(network, x))


def call(network: nn.Module, x: Inputs) -> Tensor:
    """`forward` for inputs that are already prepared."""
    args, kwargs = nested.arguments(x) if isinstance(x, Nested) else ((x,), {})
    try:
        result = unwrapped(network)(*args, **kwargs)
    except (RuntimeError, ValueError, IndexError, TypeError, AttributeError) as error:
        if isinstance(error, TapError | torch.OutOfMemoryError):
            raise
        if remedy := _remedy(network, x, str(error)):
            problem = f"The network cannot take {nested.describe(x)} ({error})."
            raise ValueError(f"{problem} {remedy}") from error
        raise
    outputs = _as_rows(result, nested.rows(x))
    for watcher in ACTIVE.watchers:
        watcher.finish_pass(outputs)
    progress.tick()
    return outputs


def features_and_outputs(network: nn.Module, head: Site, x: Inputs) -> tuple[Tensor, Tensor]:
    """One forward pass: what the linear layer at `head` reads, (n, features), and the outputs."""
    seen: dict[int, Tensor] = {}
    with Watching(network, [(head.module, head.side)], lambda at, h: seen.update({at.call: h})):
        outputs = call(network, prepare(network, x))
    features = seen.get(head.call, seen[max(seen)])
    return features if features.ndim == 2 else features.reshape(outputs.shape[0], -1), outputs


def _remedy(network: nn.Module, x: Inputs, complaint: str) -> str:
    remedies = [text for pattern, text in _REMEDIES.items() if re.search(pattern, complaint, re.I)]
    takes = signature(network)
    if isinstance(x, Nested) and len(x.args) > 1:
        names = ", ".join(takes.positional[: len(x.args)])
        return f"They went by position to {names}: to choose their places, pass them as a dict."
    if isinstance(x, Nested) and not isinstance(next(iter(x.args), nested.Slot("")), nested.Slot):
        return (
            f"Its forward() takes one argument, {takes.positional[0]}, and got them all in that. "
            "Cannot tell which of the keys or items it wants: pass that one alone."
        )
    if "dimension" in complaint and "too many indices" in complaint:
        remedies.append("If its forward() takes a dict, annotate that argument as one.")
    return " ".join(remedies[:1] + remedies[1:][-1:])


def _as_rows(result: Any, n: int) -> Tensor:
    if not isinstance(result, Tensor):
        kind = type(result).__name__
        if isinstance(result, Mapping) and "logits" in result:
            result = result["logits"]
        result = getattr(result, "logits", result)
        result = result[0] if isinstance(result, tuple | list) and result else result
        if not isinstance(result, Tensor):
            raise TypeError(
                f"The network returned a {kind} without logits. It must return a tensor, a tuple "
                "that starts with one, or an object with .logits. An encoder alone needs a head."
            )
    if result.ndim == 2 and result.shape[0] == n:
        return result
    shape = result.shape if result.shape[:1] == (n,) or n > 1 else (1, *result.shape)  # squeezed
    if shape[:1] != (n,) or sum(size > 1 for size in shape[1:]) > 1:
        raise ValueError(
            f"The network returned shape {tuple(result.shape)} for {n} rows. It must return "
            "(rows, outputs): pool its output, or pick one position."
        )
    return result.reshape(n, -1)


def require_finite_weights(network: nn.Module) -> None:
    """Rule out broken weights as the cause of outputs that are not finite."""
    for name, tensor in chain(network.named_parameters(), network.named_buffers()):
        if tensor.isnan().any() or (isinstance(tensor, nn.Parameter) and tensor.isinf().any()):
            raise ValueError(f"The network's {name} holds NaN or inf: load or train it again.")
