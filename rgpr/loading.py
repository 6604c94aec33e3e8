"""Saved models: one safetensors file, described in docs/formats.md."""

from __future__ import annotations

import hashlib
import importlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors.torch
import torch
from torch import Tensor, nn

from rgpr._core.files import write_atomically
from rgpr._core.precision import Constants
from rgpr._network.running import require_module

if TYPE_CHECKING:
    from rgpr.posteriors.model import Model

VERSION = 1
_FORMAT = "rgpr-model"
_CLASSES = {  # all that a file can ask for, and where each is found
    "RGPR": "rgpr",
    "PointEstimate": "rgpr",
    "LastLayerLaplace": "rgpr",
    "KroneckerLaplace": "rgpr",
    "SWAG": "rgpr",
    "Ensemble": "rgpr",
    "MCDropout": "rgpr",
    "TemperatureScaling": "rgpr",
    "SVDKL": "rgpr.gp",
    "SVGP": "rgpr.gp",
    "BNO": "rgpr.gp",
    "GPDNN": "rgpr.gp",
    "ConvGP": "rgpr.gp",
}


def save(model: Model, path: str | os.PathLike[str]) -> None:
    """Write `model` to `path`, which is replaced only once the new file is whole."""
    tensors: dict[str, Tensor] = {}
    description = json.dumps(
        {
            "model": _describe(model, tensors),
            "networks": [_digest(network.state_dict()) for network in model._networks()],
        }
    )
    metadata = {
        "format": _FORMAT,
        "version": str(VERSION),
        "description": description,
        "checksum": _digest(tensors, description),
    }
    write_atomically(path, safetensors.torch.save(tensors, metadata))


def load(
    path: str | os.PathLike[str], network: nn.Module | Sequence[nn.Module] | None = None
) -> Any:
    """Read a model that `save` wrote.

    Args:
        path: The file.
        network: The network that the model was fitted on, with the same weights; a list of them
            for an Ensemble, and none for an SVGP or a ConvGP.
    """
    description, tensors = _read(Path(path))
    several = isinstance(network, list | tuple | nn.ModuleList)
    given: Any = network if several else [] if network is None else [network]
    networks, expected = [require_module(each) for each in given], description["networks"]
    if len(networks) != len(expected):
        raise ValueError(
            f"{path} was fitted on {len(expected)} network(s), but {len(networks)} were given: "
            "call rgpr.load(path, network), with a list for an Ensemble and none for a GP alone."
        )
    if [_digest(each.state_dict()) for each in networks] != expected:
        raise ValueError(
            f"{path} was fitted on a network with other weights. Load those weights, in the same "
            "precision (and an Ensemble's members in the same order), or fit the model again."
        )
    with torch.inference_mode(False):
        return _build(description["model"], tensors, networks)


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}: give the path that save() wrote.")
    damaged = f"{path} is truncated, damaged or not a saved model. Restore it or save it again."
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{damaged} ({error})") from error
    if metadata.get("format") != _FORMAT:
        raise ValueError(f"{path} is not a model saved by rgpr: give the path that save() wrote.")
    version, description = metadata.get("version", ""), metadata.get("description", "")
    if version.isdigit() and int(version) > VERSION:
        raise ValueError(
            f"{path} has format version {version}, newer than this rgpr's {VERSION}: upgrade rgpr."
        )
    if not version.isdigit() or metadata.get("checksum") != _digest(tensors, description):
        raise ValueError(damaged)
    return json.loads(description), tensors


def _digest(tensors: Mapping[str, Any], text: str = "") -> str:
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        if isinstance(tensor, Tensor):
            digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
            digest.update(
                tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data
            )
    return digest.hexdigest()


def _describe(model: Any, tensors: dict[str, Tensor]) -> dict[str, Any]:
    name, state = type(model).__name__, model._export()
    if name not in _CLASSES or not type(model).__module__.startswith("rgpr."):
        raise TypeError(
            f"A {name} cannot be saved, since loading builds only rgpr's own base methods: "
            "fit it again where you need it."
        )
    arguments = {key: getattr(model, key) for key in model._ARGUMENTS}
    return {
        "class": name,
        "base": _describe(model.base, tensors) if name == "RGPR" else None,
        "arguments": arguments,
        "state": _encode(state, tensors),
    }


def _build(entry: dict[str, Any], tensors: dict[str, Tensor], networks: list[nn.Module]) -> Any:
    name = entry["class"]
    if name not in _CLASSES:
        raise ValueError(f"The file holds a {name}, which this rgpr does not know: upgrade rgpr.")
    first: list[Any] = [networks] if name == "Ensemble" else list(networks)
    if entry["base"]:
        first = [_build(entry["base"], tensors, networks)]
    model = getattr(importlib.import_module(_CLASSES[name]), name)(*first, **entry["arguments"])
    model._restore(_decode(entry["state"], tensors))
    return model


def _encode(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Turn nested state into JSON, and move its tensors to `tensors`."""
    if isinstance(value, Tensor):
        key = str(len(tensors))
        tensors[key] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
        return {"tensor": key}
    if isinstance(value, dict):
        kind = "constants" if isinstance(value, Constants) else "dict"
        return {kind: {name: _encode(item, tensors) for name, item in value.items()}}
    if isinstance(value, list | tuple):
        return [_encode(item, tensors) for item in value]
    return value


def _decode(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, list):
        return [_decode(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return tensors[content].clone()  # off the memory map, so the file may change
    items = {name: _decode(item, tensors) for name, item in content.items()}
    return Constants(items) if kind == "constants" else items
