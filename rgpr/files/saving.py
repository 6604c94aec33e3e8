"""A model as one safetensors file. Its records are described in JSON, which refers to tensors."""

import json
import os
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor

from rgpr.decisions.calibration import Calibration
from rgpr.files.atomic import write_atomically
from rgpr.formula import Posterior, Residual
from rgpr.intake.data.probe import probe_inputs
from rgpr.intake.data.schema import Schema
from rgpr.intake.network.fingerprint import Fingerprint, digest
from rgpr.likelihoods import Likelihood
from rgpr.predictor import Predictor
from rgpr.records import KINDS, Record, fields
from rgpr.sums.rare import FEWEST

VERSION = 4
_FORMAT = "rgpr-model"


class Saved(Record):
    """A base method, or RGPR with the base method that it extends."""

    name: str  # Of its class.
    arguments: dict[str, Any]  # Of its constructor.
    calibration: Calibration | None
    tuned: bool
    schema: Schema | None = None
    likelihood: Likelihood | None = None
    posterior: Posterior | None = None
    residual: Residual | None = None
    base: "Saved | None" = None

    @classmethod
    def of(cls, name: str, arguments: dict[str, Any], predictor: Predictor) -> Self:
        """For a base method."""
        calibration = None if isinstance(predictor.calibration, str) else predictor.calibration
        parts = predictor.reader.schema, predictor.likelihood, predictor.posterior
        return cls(name, arguments, calibration, predictor.tuned, *parts)


class Contents(Record):
    """All that a file holds."""

    model: Saved
    networks: list[Fingerprint]
    settings: list[float] | None  # See `Posterior.settings`.


def require_discreet(predictor: Predictor) -> None:
    """Refuse to write a file that would give training rows away."""
    if any(rows.distinct() < FEWEST for rows in predictor.training_rows):
        raise ValueError(
            f"The model was fitted on fewer than {FEWEST} distinct rows, so its file would give "
            "them away: fit it on more."
        )
    if predictor.posterior.holds_rows:
        raise ValueError(
            "This GP is from an earlier release, whose inducing points are training rows, and "
            "rgpr writes none to a file. Fit it again, and save that."
        )


def settings_of(predictor: Predictor) -> list[float] | None:
    """Those of the network that the posterior depends on, if there is a probe to show them."""
    probe = probe_inputs(predictor.reader.schema)
    return None if probe is None else predictor.posterior.settings(predictor.batch(probe))


def write(path: str | os.PathLike[str], model: Saved, predictor: Predictor) -> None:
    """Only a saved model is replaced, once the new file is whole."""
    if Path(path).is_file() and Path(path).stat().st_size and not _is_model(path):
        raise FileExistsError(
            f"{path} would be overwritten, but it is not a model saved by rgpr. It may hold a "
            "network's weights: choose another name, such as uncertainty.safetensors."
        )
    probe = probe_inputs(predictor.reader.schema)
    networks = [Fingerprint.of(network, probe) for network in predictor.reader.networks]
    tensors: dict[str, Tensor] = {}
    description = json.dumps(_encoded(Contents(model, networks, settings_of(predictor)), tensors))
    metadata = {
        "format": _FORMAT,
        "version": str(VERSION),
        "description": description,
        "checksum": digest(tensors, description),
    }
    write_atomically(path, safetensors.torch.save(tensors, metadata))


def read(path: Path) -> tuple[int, Any, dict[str, Tensor]]:
    """A file's version, its description and its tensors."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}: give the path that save() wrote.")
    damaged = f"{path} is truncated, damaged or not a saved model. Restore it or save it again."
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            # They are taken off the memory map, so that the file may change.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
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
    return int(version), json.loads(text), tensors


def _is_model(path: str | os.PathLike[str]) -> bool:
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            return (file.metadata() or {}).get("format") == _FORMAT
    except safetensors.SafetensorError:
        return False


def _encoded(value: Any, tensors: dict[str, Tensor]) -> Any:
    """A value as JSON, in which every object has one key, its kind. Tensors go to `tensors`."""
    if isinstance(value, Tensor):
        key = str(len(tensors))
        tensors[key] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
        return {"tensor": key}
    if isinstance(value, list):
        return [_encoded(item, tensors) for item in value]
    if type(value) is tuple:
        return {"tuple": _encoded(list(value), tensors)}
    if not isinstance(value, dict | tuple | Record):
        return value
    kind, items = (
        ("dict", value) if isinstance(value, dict) else (type(value).__name__, fields(value))
    )
    return {kind: {name: _encoded(item, tensors) for name, item in items.items()}}


def decoded(value: Any, tensors: dict[str, Tensor]) -> Any:
    """The way back. It builds nothing but rgpr's own records."""
    if isinstance(value, list):
        return [decoded(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return tensors[content]
    if kind == "tuple":
        return tuple(decoded(content, tensors))
    items = {name: decoded(item, tensors) for name, item in content.items()}
    if kind in ("dict", "constants"):  # Earlier versions had the second.
        return items
    if kind not in KINDS:
        raise ValueError(f"The file holds a {kind}, which this rgpr does not know: upgrade rgpr.")
    return KINDS[kind](**items)
