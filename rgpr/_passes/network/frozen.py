"""The copy of a user's network that a model owns, so that neither can change the other."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from rgpr._passes.network.copies import duplicate, sharing

_KEYS = itertools.count()
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes


@dataclass
class Ownership:
    """What rgpr knows of one of its copies. Further copies of that inherit it."""

    key: int  # tells its hooks from those of another network
    was_training: list[bool]  # each of the original's modules
    recurrent: bool
    hooked: set[tuple[str, str]] = field(default_factory=set)
    fixed: bool = False  # whether it no longer follows the original's weights
    checksums: list[int] | None = None  # of its weights, if it is fixed but shares them


def ownership(network: nn.Module) -> Ownership:
    """That of one of our copies."""
    return network._rgpr  # type: ignore[return-value]


def require_module(network: object) -> nn.Module:
    """Return `network` if it is a module that takes hooks."""
    if not isinstance(network, nn.Module):
        raise TypeError(f"The network must be a torch.nn.Module, not {type(network).__name__}.")
    if any(isinstance(module, torch.jit.ScriptModule) for module in network.modules()):
        raise TypeError("TorchScript modules take no hooks: pass the original torch.nn.Module.")
    return getattr(network, "_orig_mod", network)  # see through torch.compile


def following(network: nn.Module) -> nn.Module:
    """New modules in eval mode around the network's own tensors."""
    twin = _adopted(sharing(network := require_module(network)))
    if "_rgpr" in vars(network):  # a copy of ours, which is in eval mode whatever its original was
        ownership(twin).was_training = ownership(network).was_training
    return twin


def frozen(network: nn.Module, *, copy: bool = True) -> nn.Module:
    """The network as it is now, in eval mode. Without `copy` it shares the weights.

    One that is frozen already is returned as it is.
    """
    if is_frozen(network := require_module(network)):
        return network
    twin = duplicate(following(network)) if copy else following(network)
    ownership(twin).fixed, ownership(twin).checksums = True, None if copy else _checksums(twin)
    return twin


def is_frozen(network: nn.Module) -> bool:
    """Whether `frozen` made it."""
    return "_rgpr" in vars(network) and ownership(network).fixed


def require_unchanged(network: nn.Module, action: str) -> None:
    """Refuse `action` if the user has written to weights that a frozen network shares."""
    if (expected := ownership(network).checksums) and expected != _checksums(network):
        raise RuntimeError(
            "The network's weights have changed, and with copy=False the model shares them. "
            f"Before {action}, fit it again or restore those weights."
        )


def placement(network: nn.Module) -> tuple[torch.device, torch.dtype]:
    """The device and type of the network's first floating-point tensor."""
    first = _first_parameter(network)
    for tensor in network.buffers() if first is None else [first]:
        if tensor.is_floating_point():
            return tensor.device, tensor.dtype
    return torch.device("cpu"), torch.get_default_dtype()


def _first_parameter(module: nn.Module) -> Tensor | None:
    """Every pass asks, and `parameters()` would cost as much as a small network does."""
    for parameter in module._parameters.values():
        if parameter is not None and parameter.is_floating_point():
            return parameter
    for child in module._modules.values():
        if child is not None and (found := _first_parameter(child)) is not None:
            return found
    return None


def moved(network: nn.Module, device: torch.device) -> nn.Module:
    """The network if it is on `device` already, else a copy that is."""
    here = placement(network)[0] == torch.empty(0, device=device).device
    return network if here else duplicate(network).to(device)


def trainable_copy(network: nn.Module) -> nn.Module:
    """A copy in at least float32. If none of the network's weights train, all of the copy's do."""
    twin = duplicate(network)
    if placement(twin)[1] != torch.float64:
        twin.float()
    if not any(parameter.requires_grad for parameter in twin.parameters()):
        twin.requires_grad_()
    return twin


def start_training(twin: nn.Module, original: nn.Module) -> None:
    """Put a copy in train mode, but for the normalisation layers that the user has frozen.

    A network freezes one by its own `train()`, by freezing that layer's weights alone, or by
    leaving it in eval mode while other weights train.
    """
    twin.train()
    trains = dict(zip(original.modules(), ownership(original).was_training, strict=True))
    learning = any(parameter.requires_grad for parameter in original.parameters())
    busy = any(trains[module] for module in original.modules() if [*module.parameters(False)])
    for ours, theirs in zip(twin.modules(), original.modules(), strict=True):
        if getattr(theirs, "track_running_stats", False):
            flags = [parameter.requires_grad for parameter in theirs.parameters()]
            fixed = learning and flags and not any(flags)
            ours.training &= not fixed and (trains[theirs] or not busy)


def _adopted(twin: nn.Module) -> nn.Module:
    """The flags are set directly, since a network's own `eval()` may write to shared weights."""
    modules = list(twin.modules())
    recurrent = any(isinstance(module, nn.RNNBase) for module in modules)
    vars(twin)["_rgpr"] = Ownership(next(_KEYS), [each.training for each in modules], recurrent)
    for module in modules:
        vars(module)["training"] = False
        if "_orig_mod" in module._modules:  # a compiled part would skip our hooks
            vars(module)["forward"] = module._modules["_orig_mod"]
    return twin


def _checksums(network: nn.Module) -> list[int]:
    """Sums of the weights' bits, which no order of summation changes."""

    def total(tensor: Tensor) -> int:
        return int(tensor.detach().reshape(-1).view(_INTEGERS[tensor.element_size()]).sum())

    return [total(each) for each in itertools.chain(network.parameters(), network.buffers())]
