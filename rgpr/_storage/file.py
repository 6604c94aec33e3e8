"""One safetensors file, described in docs/formats.md."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

import safetensors.torch
import torch
from torch import Tensor

from rgpr._core.constants import Constants
from rgpr._core.files import write_atomically
from rgpr._passes.network.fingerprint import Fingerprint, digest
from rgpr._storage.versions import VERSION

_FORMAT = "rgpr-model"


class Entry(TypedDict):
    """A model: its class, its constructor's arguments, its fitted state, and its base's entry."""

    name: str
    arguments: dict[str, Any]
    state: dict[str, Any]
    base: Entry | None


def is_model(path: Path) -> bool:
    """Whether some release of rgpr saved a model in this file."""
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            return (file.metadata() or {}).get("format") == _FORMAT
    except safetensors.SafetensorError:
        return False


def write(path: str | os.PathLike[str], model: Entry, networks: Sequence[Fingerprint]) -> None:
    """Write `model` to `path`. Only a saved model is replaced, once the new file is whole."""
    if Path(path).is_file() and Path(path).stat().st_size and not is_model(Path(path)):
        raise FileExistsError(
            f"{path} would be overwritten, but it is not a model saved by rgpr. It may hold a "
            "network's weights: choose another name, such as uncertainty.safetensors."
        )
    tensors: dict[str, Tensor] = {}

    def encoded(entry: Entry) -> dict[str, Any]:
        base, state = entry["base"] and encoded(entry["base"]), _encode(entry["state"], tensors)
        return {
            "class": entry["name"],
            "base": base,
            "arguments": entry["arguments"],
            "state": state,
        }

    description = json.dumps(
        {
            "model": encoded(model),
            "networks": [each.exact for each in networks],
            "precisions": [[each.rounded, each.types] for each in networks],
            "outputs": _encode([each.outputs for each in networks], tensors),
        }
    )
    metadata = {
        "format": _FORMAT,
        "version": str(VERSION),
        "description": description,
        "checksum": digest(tensors, description),
    }
    write_atomically(path, safetensors.torch.save(tensors, metadata))


def read(path: Path) -> tuple[Entry, list[Fingerprint], int]:
    """The model, the networks that it was fitted on, and the file's version."""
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
    version, text = metadata.get("version", ""), metadata.get("description", "")
    if version.isdigit() and int(version) > VERSION:
        raise ValueError(
            f"{path} has format version {version}, newer than this rgpr's {VERSION}: upgrade rgpr."
        )
    if not version.isdigit() or metadata.get("checksum") != digest(tensors, text):
        raise ValueError(damaged)

    def decoded(entry: dict[str, Any]) -> Entry:
        state = _decode(entry["state"], tensors)
        base = entry["base"] and decoded(entry["base"])
        return Entry(name=entry["class"], arguments=entry["arguments"], state=state, base=base)

    description = json.loads(text)
    digests = description["networks"]
    precisions = description.get("precisions", [[]] * len(digests))
    networks = [Fingerprint(exact, *more) for exact, more in zip(digests, precisions, strict=True)]
    for network, outputs in zip(networks, description.get("outputs", []), strict=False):
        network.outputs = _decode(outputs, tensors)
    return decoded(description["model"]), networks, int(version)


def _encode(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Turn nested state into JSON, and move its tensors to `tensors`."""
    if isinstance(value, Tensor):
        key = str(len(tensors))
        tensors[key] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
        return {"tensor": key}
    if isinstance(value, dict | Constants):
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
