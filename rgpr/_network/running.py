"""Running a user's network, and leaving it as it was."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

_SHAPE_ERROR = re.compile(r"shape|size|dimension|channels|\dD|elements", re.IGNORECASE)


def require_module(network: object) -> nn.Module:
    """Return `network` if it is a module that takes hooks."""
    if not isinstance(network, nn.Module):
        raise TypeError(f"The network must be a torch.nn.Module, not {type(network).__name__}.")
    if any(isinstance(module, torch.jit.ScriptModule) for module in network.modules()):
        raise TypeError("TorchScript modules take no hooks: pass the original torch.nn.Module.")
    return getattr(network, "_orig_mod", network)  # see through torch.compile


@contextmanager
def evaluating(*networks: nn.Module) -> Iterator[None]:
    """Run a block in eval mode, without gradients or autocast, whatever the caller's mode.

    The flags are set directly, because a network's own `eval()` may do more, such as merge weights.
    """
    training = [module for network in networks for module in network.modules() if module.training]
    try:
        for module in training:
            module.training = False
        with torch.inference_mode(False), torch.no_grad(), ExitStack() as stack:
            for device in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
                stack.enter_context(torch.autocast(device, enabled=False))
            yield
    finally:
        for module in training:
            module.training = True


def placement(network: nn.Module) -> tuple[torch.device, torch.dtype]:
    """The device and type of the network's first floating-point tensor."""
    for tensor in chain(network.parameters(), network.buffers()):
        if tensor.is_floating_point():
            return tensor.device, tensor.dtype
    return torch.device("cpu"), torch.get_default_dtype()


def prepare(network: nn.Module, x: Tensor) -> Tensor:
    """A copy of `x` as the network wants it, which in-place layers may overwrite."""
    device, dtype = placement(network)
    embeddings = (isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in network.modules())
    indices = not x.is_floating_point() and any(embeddings)
    return x.to(device, x.dtype if indices else dtype, copy=True)


def forward(network: nn.Module, x: Tensor, weights: dict[str, Tensor] | None = None) -> Tensor:
    """The network's outputs as (n, outputs), with `weights` standing in for its own if given."""
    return call(network, prepare(network, x), weights)


def call(network: nn.Module, x: Tensor, weights: dict[str, Tensor] | None = None) -> Tensor:
    """`forward` for an input that is already prepared."""
    try:
        result = torch.func.functional_call(network, weights, x) if weights else network(x)
    except (RuntimeError, ValueError, IndexError) as error:
        ours = isinstance(error, TapError | torch.OutOfMemoryError)
        if ours or not _SHAPE_ERROR.search(str(error)):
            raise
        raise ValueError(
            f"The network cannot take inputs of shape {tuple(x.shape)} ({error}). "
            "Pass the shape it was trained on, with rows as the first dimension."
        ) from error
    return _as_rows(result, len(x))


class TapError(ValueError):
    """Raised from a hook, and so to be passed on as it is."""


def _as_rows(result: Any, n: int) -> Tensor:
    if isinstance(result, Mapping) and "logits" in result:
        result = result["logits"]
    result = getattr(result, "logits", result)
    if not isinstance(result, Tensor):
        raise TypeError(
            f"The network returned a {type(result).__name__}. Wrap it in a module that returns "
            "one tensor, or an object with .logits."
        )
    shape = result.shape if result.shape[:1] == (n,) or n > 1 else (1, *result.shape)  # squeezed
    if shape[:1] != (n,) or sum(size > 1 for size in shape[1:]) > 1:
        raise ValueError(
            f"The network returned shape {tuple(result.shape)} for {n} rows. "
            "It must return (rows, outputs): pool or flatten its output."
        )
    return result.reshape(n, -1)


def require_finite_weights(network: nn.Module) -> None:
    """Rule out broken weights as the cause of outputs that are not finite."""
    for name, tensor in chain(network.named_parameters(), network.named_buffers()):
        if tensor.isnan().any() or (isinstance(tensor, nn.Parameter) and tensor.isinf().any()):
            raise ValueError(f"The network's {name} holds NaN or inf: load or train it again.")


def moved(network: nn.Module, device: torch.device) -> nn.Module:
    """The network if it is on `device` already, else a copy that is."""
    here = placement(network)[0] == torch.empty(0, device=device).device
    return network if here else copy.deepcopy(network).to(device)


def trainable_copy(network: nn.Module) -> nn.Module:
    """A copy in at least float32. If the network is wholly frozen, the copy is not."""
    duplicate = copy.deepcopy(network)
    if placement(duplicate)[1] != torch.float64:
        duplicate.float()
    if not any(parameter.requires_grad for parameter in duplicate.parameters()):
        duplicate.requires_grad_()
    return duplicate
