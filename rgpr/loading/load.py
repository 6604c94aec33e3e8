"""From a saved file and the user's network back to a model."""

import importlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from rgpr.decisions.calibration import UNCALIBRATED
from rgpr.files import saving
from rgpr.files.saving import Contents, Saved
from rgpr.intake.data.probe import probe_inputs
from rgpr.intake.network.copies import sharing
from rgpr.intake.network.fingerprint import Fingerprint
from rgpr.intake.network.frozen import require_module, unwrapped
from rgpr.loading import version_3
from rgpr.predictor import Predictor
from rgpr.residual.model import RGPR
from rgpr.torch_settings import shielded

_GPS = ["SVDKL", "SVGP", "BNO", "GPDNN", "ConvGP"]
_OTHERS = ["PointEstimate", "TemperatureScaling", "LastLayerLaplace", "KroneckerLaplace"]
_OTHERS += ["SWAG", "Ensemble", "MCDropout"]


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
    given: Any = [] if network is None else network
    if not isinstance(given, list | tuple | nn.ModuleList):
        given = [given]
    given = list(map(require_module, given))
    with shielded():
        version, description, tensors = saving.read(Path(path))
        if version < saving.VERSION:
            contents = version_3.contents(description, tensors, version, given)
        else:
            contents = saving.decoded(description, tensors)
        if len(given) != len(contents.networks):
            raise ValueError(
                f"{path} was fitted on {len(contents.networks)} network(s), but {len(given)} were "
                "given: call rgpr.load(path, network), with a list for an Ensemble and none for a "
                "GP alone."
            )
        pairs = zip(given, contents.networks, strict=True)
        networks = [_matching(each, saved, any_precision, path) for each, saved in pairs]
        model = _built(contents.model, networks, copy)
        _require_same_outputs(model.predictor, contents, path)
    return model


def _matching(network: nn.Module, saved: Fingerprint, lenient: bool, path: object) -> nn.Module:
    """The network, wrapped as it was when the model was fitted."""
    remedy = "Load those weights (and an Ensemble's members in order), or fit the model again."
    if not saved.rounded:
        remedy += " For another precision, load this file with the original and save it anew."
    for candidate in _wrappings(network):
        found = Fingerprint.of(candidate, None)
        if saved.same_weights(found, any_precision=lenient):
            return candidate
        if saved.same_weights(found, any_precision=True):
            remedy = "They differ in precision alone: pass any_precision=True to accept them."
    raise ValueError(f"{path} was fitted on a network with other weights. {remedy}")


def _wrappings(network: nn.Module) -> Iterator[nn.Module]:
    yield network
    bare = sharing(unwrapped(network))
    for module in list(bare.modules()):  # Parts of it may be compiled.
        for name, child in module.named_children():
            setattr(module, name, getattr(child, "_orig_mod", child))
    yield bare
    wrapper = nn.DataParallel.__new__(nn.DataParallel)  # Its constructor would move the network.
    nn.Module.__init__(wrapper)
    wrapper.module, wrapper.device_ids = bare, []
    yield wrapper


def _built(saved: Saved, networks: list[nn.Module], copy: bool) -> Any:
    own: Any = {"calibration": saved.calibration or UNCALIBRATED, "tuned": saved.tuned}
    if saved.base is not None:
        base = _built(saved.base, networks, copy)
        predictor = replace(base.predictor, residual=saved.residual, **own)
        return RGPR(base, **saved.arguments).take(predictor)
    if saved.name not in _GPS + _OTHERS or saved.likelihood is None or saved.posterior is None:
        raise ValueError(f"The file holds a {saved.name}, which this rgpr does not know.")
    kind = getattr(importlib.import_module("rgpr.gp" if saved.name in _GPS else "rgpr"), saved.name)
    base = kind(*[networks] if saved.name == "Ensemble" else networks, **saved.arguments)
    reader = base.reader_for(saved.schema, copy=copy)
    running = saved.posterior.networks(reader.networks)
    base.predictor = Predictor(
        reader, running, saved.likelihood, saved.posterior, fitted=True, **own
    )
    return base


def _require_same_outputs(predictor: Predictor, contents: Contents, path: object) -> None:
    probe = probe_inputs(predictor.reader.schema)
    for network, saved in zip(predictor.reader.networks, contents.networks, strict=True):
        if not saved.same_outputs(network, probe):
            raise ValueError(
                f"{path} was fitted on a network that gave other outputs. Load the same weights, "
                "quantised ones too, and switch to the same adapter; or fit again."
            )
    if contents.settings is not None and contents.settings != saving.settings_of(predictor):
        raise ValueError(
            f"{path} was fitted on a network with the dropout rates {contents.settings}. Give the "
            "network those, or fit again."
        )
