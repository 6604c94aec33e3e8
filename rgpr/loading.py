"""From a saved file and the user's network back to a model."""

from __future__ import annotations

import importlib
import os
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from rgpr._network.copies import sharing
from rgpr._network.fingerprint import Fingerprint
from rgpr._network.running import require_module, unwrapped
from rgpr._storage import file
from rgpr._storage.versions import VERSION as VERSION

_CLASSES = {  # all that a file can ask for, by where it is found
    "rgpr": "RGPR PointEstimate LastLayerLaplace KroneckerLaplace SWAG Ensemble MCDropout "
    "TemperatureScaling",
    "rgpr.gp": "SVDKL SVGP BNO GPDNN ConvGP",
}


def load(
    path: str | os.PathLike[str],
    network: nn.Module | Sequence[nn.Module] | None = None,
    *,
    any_precision: bool = False,
) -> Any:
    """Read a model that `save` wrote.

    Args:
        path: The file.
        network: The network that the model was fitted on, with the same weights; a list of them
            for an Ensemble, and none for an SVGP or a ConvGP. It may have gained or lost a
            wrapper from `torch.compile`, `DataParallel` or `DistributedDataParallel`.
        any_precision: Also accept those weights in another floating-point type, as after `half()`.

    Examples:
        >>> model.save("uncertainty.safetensors")
        >>> loaded = rgpr.load("uncertainty.safetensors", network)
        >>> loaded.predict(x).probs.equal(model.predict(x).probs)
        True
    """
    entry, expected = file.read(Path(path))
    several = isinstance(network, list | tuple | nn.ModuleList)
    given: Any = network if several else [] if network is None else [network]
    if len(given) != len(expected):
        raise ValueError(
            f"{path} was fitted on {len(expected)} network(s), but {len(given)} were given: "
            "call rgpr.load(path, network), with a list for an Ensemble and none for a GP alone."
        )
    pairs = zip(given, expected, strict=True)
    networks = [_matching(require_module(n), saved, any_precision, path) for n, saved in pairs]
    with torch.inference_mode(False):
        return _build(entry, networks)


def _matching(network: nn.Module, saved: Fingerprint, lenient: bool, path: object) -> nn.Module:
    """The network, wrapped as it was when the model was fitted."""
    remedy = "Load those weights (and an Ensemble's members in order), or fit the model again."
    if not saved.rounded:
        remedy += " For another precision, load this file with the original and save it anew."
    for candidate in _wrappings(network):
        found = Fingerprint.of(candidate)
        if saved.agrees(found, any_precision=lenient):
            return candidate
        if saved.agrees(found, any_precision=True):
            remedy = "They differ in precision alone: pass any_precision=True to accept them."
    raise ValueError(f"{path} was fitted on a network with other weights. {remedy}")


def _wrappings(network: nn.Module) -> Iterator[nn.Module]:
    yield network
    bare = unwrapped(network)
    if any(hasattr(module, "_orig_mod") for module in bare.modules()):  # parts of it are compiled
        bare = sharing(bare)
        for module in list(bare.modules()):
            children = module._modules.items()
            module._modules = OrderedDict((k, getattr(m, "_orig_mod", m)) for k, m in children)
    if bare is not network:
        yield bare
    wrapper = nn.DataParallel.__new__(nn.DataParallel)  # whose constructor would move the network
    nn.Module.__init__(wrapper)
    wrapper.module, wrapper.device_ids = bare, []
    yield wrapper


def _build(entry: file.Entry, networks: list[nn.Module]) -> Any:
    name = entry["name"]
    home = next((module for module, names in _CLASSES.items() if name in names.split()), None)
    if home is None:
        raise ValueError(f"The file holds a {name}, which this rgpr does not know: upgrade rgpr.")
    first: list[Any] = [networks] if name == "Ensemble" else list(networks)
    if entry["base"]:
        first = [_build(entry["base"], networks)]
    model = getattr(importlib.import_module(home), name)(*first, **entry["arguments"])
    model.restore(entry["state"])
    model.restored()
    return model
