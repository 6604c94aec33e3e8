"""`rgpr.fit`: the best that this project knows, in one call and one pass over the data."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from rgpr.bases.laplace.last_layer import LastLayerLaplace, LastLayerSums
from rgpr.bases.method import BaseMethod
from rgpr.bases.point import PointEstimate
from rgpr.bases.temperature import TemperatureScaling
from rgpr.checks import count
from rgpr.decisions.calibration import Predicted
from rgpr.extension.base_tuning import class_counts, tuned_base
from rgpr.extension.damage import Originals
from rgpr.extension.noise_scale import NoiseSums
from rgpr.extension.radial import Radial
from rgpr.extension.radial_sums import RadialSums
from rgpr.extension.sources import Sources
from rgpr.formula import Tempered
from rgpr.intake.data.batches import Data
from rgpr.intake.data.schema import Schema
from rgpr.intake.meeting import declared_likelihood
from rgpr.intake.passes import Pass, in_blocks
from rgpr.intake.taps.choosing import checked_layers, choose_taps
from rgpr.intake.taps.plan import Plan
from rgpr.likelihoods import Numbers
from rgpr.predictor import Predictor
from rgpr.records import tensors_of
from rgpr.residual.model import RGPR
from rgpr.residual.tunable import Measured
from rgpr.torch_settings import shielded

_KRONECKER = 1024, 4096  # Up to so many outputs and features, their factors are decomposed.
_NLL_TOLERANCE = 0.01


def fit(
    network: nn.Module,
    train: Data | None = None,
    validation: Data | None = None,
    likelihood: str | None = "auto",
    *,
    layers: Sequence[str] | None = None,
    seed: int = 0,
    copy: bool = True,
    classes: Sequence[str] | None = None,
    ignore_index: int = -100,
) -> RGPR:
    """A tuned and calibrated RGPR with radial taps, this project's extension of the paper.

    Its base is last-layer Laplace, with a prior and a temperature chosen together; or the
    temperature alone if the network does not end in a linear layer. A bias for each class is added
    if the validation data clearly show one. A regression takes its noise from them, and learns how
    that varies with the input. A classifier rehearses on at most 1,200 damaged copies of validation
    rows, to learn where doubt helps. No outliers are needed, and the network is left as it was.

    Args:
        network: A trained network that returns logits or regression outputs, for each input or
            at each of its positions; or an encoder.
        train: Data like those that it was trained on, which pass through it once. Without them,
            five of every eight validation rows take their place.
        validation: Data that it was not trained on. Half of the rows tune the model, and the other
            half calibrate it. The least is 24, or 64 without `train`, and 2,000 are plenty.
            Without targets there are novelty and p-values, but no sets or intervals.
        likelihood: "classification", "regression", "multilabel", or None for an encoder. "auto" is
            the first, unless a model from `transformers` has another `problem_type`.
        layers: The taps, as for `RGPR`.
        seed: Decides which validation rows do which.
        copy: The model keeps a frozen copy of the network. With False it shares the weights
            instead, to save their memory, and refuses to predict once they have changed.
        classes: Their names, in the order of the logits. Targets may then be those names. By
            default they are the network's `config.id2label`, or else the data set's `classes`.
        ignore_index: The label of rows or positions that are to be left out.

    Returns:
        An `RGPR`. Its `predict` gives a `Prediction`, with probabilities, novelty and decisions.

    Raises:
        ValueError: If there are too few validation rows, if they are training rows, or if their
            labels do not match the network's classes.

    Examples:
        >>> model = rgpr.fit(network, train, validation)
        >>> prediction = model.predict(torch.tensor([[5.0, 0.0], [5000.0, 0.0]]))
        >>> prediction.confidence.round(decimals=1).tolist()  # near the data, and far away
        [1.0, 0.3]
        >>> (prediction.p_value <= 0.05).tolist()  # which to reject
        [False, True]
    """
    layers, seed = checked_layers(layers), count("seed", seed, minimum=0)
    with shielded():
        plain = _plain(network, likelihood, copy, classes, ignore_index)
        data = Sources(plain, train, validation, seed)
        base = _base_for(network, plain, data)

        # Learn where the training rows lie, and how sure the last layer is.
        plan = choose_taps(plain.networks, plain.reader, data.first, layers)
        sums, originals = _Sums(plain, base, plan), Originals(plain, plan, seed)
        for seen in in_blocks(data.training(sums.taps, sums.head, originals)):
            sums.add(seen)
        untuned, taps = sums.finished()

        # Tune the base and then the taps, on some of the held-out rows and on damaged copies.
        tuning, calibrating = data.held_out()
        base.predictor = tuned_base(untuned, tuning, sums.classes)
        taps = sums.taps.adapted(taps, tuning)
        predictor = base.predictor.changed(residual=taps)
        measured = Measured.of(predictor, [(tuning, tuning.targets)])
        taps = taps.tuned_to(measured, originals.measured(predictor), _NLL_TOLERANCE)
        if sums.noise is not None and tuning.targets is not None:
            taps = replace(taps, noise_scale=sums.noise.finished(tuning))
        predictor = base.predictor.changed(residual=taps, tuned=True)

        # Calibrate on the others.
        columns, _ = predictor.columns(calibrating)
        assert calibrating.inputs is not None
        predictor = predictor.calibrated(
            Predicted(columns, calibrating.targets, calibrating.inputs)
        )
    return RGPR(base, layers, taps="radial").take(predictor, data.rows)


def _plain(
    network: nn.Module, name: str | None, copy: bool, classes: Sequence[str] | None, ignored: int
) -> Predictor:
    """The frozen network alone."""
    method = PointEstimate(network, declared_likelihood(network) if name == "auto" else name)
    names = None if classes is None else np.ravel(classes).astype(str).tolist()
    schema = Schema(classes=names, ignore_index=count("ignore_index", ignored, minimum=-(2**63)))
    reader = method.reader_for(schema, copy=copy)
    reader.for_fit = True
    return Predictor(reader, reader.networks, reader.likelihood, Tempered(), fitted=True)


def _base_for(network: nn.Module, plain: Predictor, data: Sources) -> BaseMethod:
    """Last-layer Laplace if the network and the data allow it, and else the best without it."""
    name, head = plain.likelihood.NAME, plain.reader.traced.head
    has_head = head is not None and plain.reader.schema.class_axis is None
    if not data.tunable or (name == Numbers.NAME and not (data.labelled and has_head)):
        return PointEstimate(network, name)
    if head is None or not has_head:
        return TemperatureScaling(network, name)
    layer: Any = plain.networks[0].get_submodule(head.module)
    small = layer.out_features <= _KRONECKER[0] and layer.in_features <= _KRONECKER[1]
    return LastLayerLaplace(network, name, structure="kron" if small else "diag")


class _Sums:
    """All that is learnt from the training passes. `classes` counts the rows of each."""

    def __init__(self, plain: Predictor, base: BaseMethod, plan: Plan) -> None:
        self._plain, likelihood = plain, plain.likelihood
        self.taps = RadialSums(plain, plan)
        self.classes = torch.zeros(likelihood.class_count(plain.reader.schema.outputs))
        self.head = self.noise = self._laplace = None
        if isinstance(base, LastLayerLaplace):
            self.head = head = plain.reader.traced.required_head("LastLayerLaplace")
            self._laplace = LastLayerSums(
                plain.networks[0], head, likelihood, base.structure, in_units=True, exact=False
            )
        if isinstance(likelihood, Numbers):
            self.noise = NoiseSums(self.taps.last, plain.reader.schema.outputs)

    def add(self, seen: Pass) -> None:
        if len(self.classes):
            self.classes += class_counts(self._plain.likelihood, seen.outputs, seen.targets)
        for sums in (self.taps, self._laplace, self.noise):
            if sums is not None:
                sums.add(seen)

    def finished(self) -> tuple[Predictor, Radial]:
        base, taps = self._plain, self.taps.finished()
        for tensor in tensors_of(taps):
            base.reader.finite(tensor)
        if self._laplace is not None:
            posterior, likelihood = self._laplace.finished(None)
            base, self._laplace = base.changed(posterior=posterior, likelihood=likelihood), None
        return base, taps
