"""Telling whether a network is the one that a model was fitted on."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from rgpr._passes.data.nested import FIRST, Inputs, Nested
from rgpr._passes.data.schema import Schema
from rgpr._passes.network.measuring import are_close, steady_outputs

_ROUNDINGS = (torch.float32, torch.float16, torch.bfloat16)


def digest(tensors: Mapping[str, Any], text: str = "") -> str:
    """A SHA-256 of the text, and of the tensors' names, types, shapes and values."""
    found = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        if isinstance(tensor, Tensor):
            found.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
            found.update(
                tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data
            )
    return found.hexdigest()


@dataclass
class Fingerprint:
    """Digests of a network's weights, and its outputs for a made-up input.

    The outputs show what the `state_dict` does not: another adapter, or other packed int8 weights.
    """

    exact: str
    rounded: list[str] = field(default_factory=list)  # to each common precision
    types: str = ""  # of its floating-point tensors
    outputs: Tensor | None = None

    @classmethod
    def of(cls, network: nn.Module, schema: Schema | None = None) -> Fingerprint:
        """Read all of its weights. With a schema, `probe` it too."""
        state = network.state_dict()
        floats = {k: v for k, v in state.items() if isinstance(v, Tensor) and v.is_floating_point()}
        types, exact = {tensor.dtype for tensor in floats.values()}, digest(state)
        rounded = [
            exact
            if types == {kind}
            else digest(state | {k: v.float().to(kind) for k, v in floats.items()})
            for kind in _ROUNDINGS
        ]
        outputs = None if schema is None else probe(network, schema)
        return cls(exact, rounded, " ".join(sorted(map(str, types))), outputs)

    def same_weights(self, other: Fingerprint, *, any_precision: bool) -> bool:
        """Whether the digests agree, perhaps but for a change of the weights' type."""
        converted = any_precision and self.types != other.types
        return self.exact == other.exact or (converted and bool({*self.rounded} & {*other.rounded}))

    def same_outputs(self, outputs: Tensor | None) -> bool:
        """Whether another `probe` gave the same, if this one gave anything."""
        return self.outputs is None or (outputs is not None and are_close(outputs, self.outputs))


def probe(network: nn.Module, schema: Schema) -> Tensor | None:
    """The outputs for made-up inputs; None if the network is random, or refuses such inputs."""
    if schema.call is None:
        return None
    (args, kwargs, types), rows = schema.call, 1 if schema.one_row else 4
    tensors = {}
    for name, kind in types.items():
        shape, dtype = torch.Size([rows, *schema.shapes[name]]), getattr(torch, kind)
        steps = torch.arange(shape.numel()).view(shape)
        # Ones and zeros are valid as token ids and as masks, and ones as lengths.
        whole = (steps + 1) % 2 if len(shape) > 1 else torch.ones(rows)
        tensors[name] = (steps.double().sin() if dtype.is_floating_point else whole).to(dtype)
    x: Inputs = tensors[FIRST] if args is None else Nested(tensors, tuple(args), kwargs)
    try:
        with torch.random.fork_rng(devices=[]):
            first, second = (steady_outputs(network, x) for _ in range(2))
    except ValueError:
        return None
    return first if first.isfinite().all() and first.equal(second) else None
