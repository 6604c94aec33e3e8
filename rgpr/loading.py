"""From a saved file and the user's network back to a model."""

from __future__ import annotations

import importlib
import os
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from rgpr._core.context import evaluating
from rgpr._passes.network.copies import sharing
from rgpr._passes.network.fingerprint import Fingerprint, probe
from rgpr._passes.network.frozen import require_module
from rgpr._passes.network.running import unwrapped
from rgpr._storage import file
from rgpr._storage.versions import upgraded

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
    copy: bool = True,
) -> Any:
    """Read a model that `save` wrote.

    Args:
        path: The file.
        network: The network that the model was fitted on, with the same weights; a list of them
            for an Ensemble, and none for an SVGP or a ConvGP. It may have gained or lost a
            wrapper from `torch.compile`, `DataParallel` or `DistributedDataParallel`.
        any_precision: Also accept those weights in another floating-point type, as after `half()`.
        copy: With False the model shares the network's weights, as in `rgpr.fit`.

    Returns:
        The model, which predicts as it did when it was saved.

    Raises:
        FileNotFoundError: If there is no such file.
        ValueError: If the file is damaged or too new, or the network is another one.

    Examples:
        >>> model.save("uncertainty.safetensors")
        >>> loaded = rgpr.load("uncertainty.safetensors", network)
        >>> loaded.predict(x).probs.equal(model.predict(x).probs)
        True
    """
    entry, expected, version = file.read(Path(path))
    several = isinstance(network, list | tuple | nn.ModuleList)
    given: Any = network if several else [] if network is None else [network]
    if len(given) != len(expected):
        raise ValueError(
            f"{path} was fitted on {len(expected)} network(s), but {len(given)} were given: "
            "call rgpr.load(path, network), with a list for an Ensemble and none for a GP alone."
        )
    pairs = zip(given, expected, strict=True)
    with evaluating():
        networks = [_matching(require_module(n), saved, any_precision, path) for n, saved in pairs]
        model = _build(entry, version, networks, copy)
        own, schema, _ = model._reader
        for each, saved in zip(own, expected, strict=True):
            if not saved.same_outputs(probe(each, schema)):
                raise ValueError(
                    f"{path} was fitted on a network that gave other outputs. Load the same "
                    "weights, quantised ones too, and switch to the same adapter; or fit again."
                )
    return model


def _matching(network: nn.Module, saved: Fingerprint, lenient: bool, path: object) -> nn.Module:
    """The network, wrapped as it was when the model was fitted."""
    remedy = "Load those weights (and an Ensemble's members in order), or fit the model again."
    if not saved.rounded:
        remedy += " For another precision, load this file with the original and save it anew."
    for candidate in _wrappings(network):
        found = Fingerprint.of(candidate)
        if saved.same_weights(found, any_precision=lenient):
            return candidate
        if saved.same_weights(found, any_precision=True):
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


def _build(entry: file.Entry, version: int, networks: list[nn.Module], copy: bool) -> Any:
    name = entry["name"]
    home = next((module for module, names in _CLASSES.items() if name in names.split()), None)
    if home is None:
        raise ValueError(f"The file holds a {name}, which this rgpr does not know: upgrade rgpr.")
    first: list[Any] = [networks] if name == "Ensemble" else list(networks)
    if entry["base"]:
        first = [_build(entry["base"], version, networks, copy)]
    model = getattr(importlib.import_module(home), name)(*first, **entry["arguments"])
    model._copies = copy
    model._restore(upgraded(name, entry["state"], version, networks))
    model._calibrated_at = model._settings()  # the state is complete, and its calibration holds
    return model
