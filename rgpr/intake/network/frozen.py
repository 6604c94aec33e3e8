"""The copy of a user's network that a model owns, so that neither can change the other."""

import itertools
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from rgpr.intake.network.copies import duplicate, sharing, tensors_by_name
from rgpr.precision import CPU, Place

_KEYS = itertools.count()
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes
_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


@dataclass
class Notes:
    """What rgpr knows of one of its copies. Further copies of that inherit it."""

    key: int  # It tells this network's hooks from another's.
    was_training: list[bool]  # For each of the original's modules.
    recurrent: bool
    hooked: set[tuple[str, str]] = field(default_factory=set)
    frozen: bool = False  # It no longer follows the original's weights.
    checksums: list[bytes] | None = None  # Of its weights, if it is frozen but shares them.


def notes_on(network: nn.Module) -> Notes:
    """Those on one of our copies."""
    notes: Notes = vars(network)["rgpr_notes"]
    return notes


def require_module(network: object) -> nn.Module:
    """Return `network` if it is a module that takes hooks. It sees through `torch.compile`."""
    if not isinstance(network, nn.Module):
        raise TypeError(f"The network must be a torch.nn.Module, not {type(network).__name__}.")
    if any(isinstance(module, torch.jit.ScriptModule) for module in network.modules()):
        raise TypeError("TorchScript modules take no hooks: pass the original torch.nn.Module.")
    return getattr(network, "_orig_mod", network)


def unwrapped(network: nn.Module) -> nn.Module:
    """What we run of a data-parallel network. Its replicas would run in threads of their own."""
    return require_module(network.module) if isinstance(network, _PARALLEL) else network


def following(network: nn.Module) -> nn.Module:
    """New modules in eval mode around the network's own tensors.

    The modes are set directly, since a network's own `eval()` may write to the shared weights.
    """
    twin = sharing(network)
    modules = list(twin.modules())
    modes = [module.training for module in modules]
    if "rgpr_notes" in vars(network):
        modes = notes_on(network).was_training
    recurrent = any(isinstance(module, nn.RNNBase) for module in modules)
    vars(twin)["rgpr_notes"] = Notes(next(_KEYS), modes, recurrent)
    for module in modules:
        vars(module)["training"] = False
        for name, child in module.named_children():
            if name == "_orig_mod":  # A compiled part would skip our hooks.
                vars(module)["forward"] = child
    return twin


def frozen(network: nn.Module, *, copy: bool) -> nn.Module:
    """The network as it is now, in eval mode. Without `copy` it shares the weights."""
    if "rgpr_notes" in vars(network) and notes_on(network).frozen:
        return network
    twin = duplicate(following(network)) if copy else following(network)
    notes = notes_on(twin)
    notes.frozen = True
    notes.checksums = None if copy else _checksums(twin)
    return twin


def require_unchanged(network: nn.Module, action: str) -> None:
    """Refuse `action` if the user has written to weights that a frozen network shares."""
    expected = notes_on(network).checksums
    if expected and expected != _checksums(network):
        raise RuntimeError(
            "The network's weights have changed, and with copy=False the model shares them. "
            f"Before {action}, fit it again or restore those weights."
        )


def _checksums(network: nn.Module) -> list[bytes]:
    """Sums of the weights' bits by row and by column, so that a change of order shows too."""
    found = []
    for tensor in tensors_by_name(network).values():
        bits = torch.atleast_2d(tensor.detach()).flatten(1).view(_INTEGERS[tensor.element_size()])
        sums = [bits.sum(dim=axis, dtype=bits.dtype) for axis in (0, 1)]
        found.append(torch.cat(sums).cpu().numpy().tobytes())
    return found


def place_of(network: nn.Module) -> Place:
    """The type and the device of the network's first floating-point tensor."""
    first = _first_parameter(network)
    for tensor in network.buffers() if first is None else [first]:
        if tensor.is_floating_point():
            return Place(tensor.dtype, tensor.device)
    return Place(torch.get_default_dtype(), CPU)


def _first_parameter(module: nn.Module) -> Tensor | None:
    """Every pass asks, and `parameters()` would cost as much as a small network does."""
    for parameter in module._parameters.values():
        if parameter is not None and parameter.is_floating_point():
            return parameter
    for child in module._modules.values():
        found = None if child is None else _first_parameter(child)
        if found is not None:
            return found
    return None


def moved(network: nn.Module, device: torch.device) -> nn.Module:
    """The network if it is on `device` already, and else a copy that is."""
    if place_of(network).device == torch.empty(0, device=device).device:
        return network
    return duplicate(network).to(device)
