"""Telling whether a network is the one that a model was fitted on."""

import hashlib
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from rgpr.intake.data.inputs import Inputs
from rgpr.intake.network.trials import are_close, steady_outputs
from rgpr.records import Record

_ROUNDINGS = (torch.float32, torch.float16, torch.bfloat16)


def digest(tensors: Mapping[str, Any], text: str = "") -> str:
    """A SHA-256 of the text, and of the tensors' names, types, shapes and values."""
    found = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        if isinstance(tensor, Tensor):
            found.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
            values = tensor.detach().cpu().contiguous().flatten()
            found.update(values.view(torch.uint8).numpy().data)
    return found.hexdigest()


class Fingerprint(Record):
    """Digests of a network's weights, and its outputs for a probe.

    The outputs show what the `state_dict` does not: another adapter, or other packed int8 weights.
    """

    exact: str
    rounded: list[str]  # After rounding to each common precision.
    types: str  # Of its floating-point tensors.
    outputs: Tensor | None

    @classmethod
    def of(cls, network: nn.Module, probe: Inputs | None) -> Self:
        state = network.state_dict()
        floats = {k: v for k, v in state.items() if isinstance(v, Tensor) and v.is_floating_point()}
        types = {tensor.dtype for tensor in floats.values()}
        exact = digest(state)
        rounded = []
        for dtype in _ROUNDINGS:
            converted = {name: tensor.float().to(dtype) for name, tensor in floats.items()}
            rounded.append(exact if types == {dtype} else digest(state | converted))
        return cls(exact, rounded, " ".join(sorted(map(str, types))), _outputs(network, probe))

    def same_weights(self, other: "Fingerprint", *, any_precision: bool) -> bool:
        """Whether the digests agree, perhaps but for a change of the weights' type."""
        if any_precision and self.types != other.types and {*self.rounded} & {*other.rounded}:
            return True
        return self.exact == other.exact

    def same_outputs(self, network: nn.Module, probe: Inputs | None) -> bool:
        """Whether the network gives these outputs too, if there are any."""
        if self.outputs is None:
            return True
        found = _outputs(network, probe)
        return found is not None and are_close(found, self.outputs)


def _outputs(network: nn.Module, probe: Inputs | None) -> Tensor | None:
    """There are none if the network is random, or refuses the probe."""
    if probe is None:
        return None
    try:
        with torch.random.fork_rng(devices=[]):
            first, second = steady_outputs(network, probe), steady_outputs(network, probe)
    except ValueError:
        return None
    return first if first.equal(second) else None
