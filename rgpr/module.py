"""The `torch.nn.Module` that a fitted model becomes."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from rgpr.decisions.calibration import coverage_in
from rgpr.decisions.p_values import PValues
from rgpr.formula import Formula
from rgpr.intake import positions
from rgpr.intake.data.inputs import Inputs
from rgpr.intake.network.copies import duplicate
from rgpr.intake.network.frozen import unwrapped
from rgpr.intake.network.hooks import attach
from rgpr.intake.passes import Batch
from rgpr.likelihoods import Columns
from rgpr.precision import Place, double, single
from rgpr.predictor import Predictor
from rgpr.records import Record, mapped, placed, tensors_of
from rgpr.torch_settings import rounds_products, without_autocast

_ALWAYS: list[str] = ["mean", "variance", "probs", "novelty"]


class Fitted(Record):
    """All tensors of a module."""

    anchor: Tensor  # It is empty, and shows the type and the device.
    formula: Formula
    p_values: PValues | None
    thresholds: Tensor | None

    def outputs(self, batch: Batch) -> Columns:
        """Here the largest float stands for infinity."""
        formula, place = self.formula, batch.place
        outputs, seen = formula.posterior.read(batch, formula.residual)
        answer = formula.answer(outputs, seen, place)
        columns = formula.columns(answer, place, torch.finfo(place.dtype).max)
        found = {name: columns[name] for name in _ALWAYS if name in columns}
        if self.p_values is not None:
            found["p_value"] = self.p_values(columns)
        if self.thresholds is not None:
            found |= formula.likelihood.decided(columns)
            found |= formula.likelihood.covering(columns, self.thresholds)
        shape = batch.reader.schema.output_shape
        if shape is None:
            return found
        return {name: positions.arranged(c, shape, answer.seen.grid) for name, c in found.items()}


class ModelModule(nn.Module):
    """Takes the network's own arguments, and returns a dict of tensors.

    It owns a copy of the network, and has the fitted tensors as buffers.
    """

    def __init__(self, predictor: Predictor, level: float | None) -> None:
        super().__init__()
        fitted = _fitted(predictor, level)
        for network in predictor.networks:
            head = fitted.formula.posterior.features_at()
            attach(network, [head.hook] if head else [])
            attach(network, predictor.residual.plan.hooks() if predictor.residual else [])
        reader = predictor.reader.on(predictor.networks)
        reader.schema = replace(reader.schema, probe=None)
        self._reader, self._fitted = duplicate((reader, fitted))
        self.network = next(iter(self._reader.networks), None)
        self._tensors = tensors_of(self._fitted)
        for number, tensor in enumerate(self._tensors):
            self.register_buffer(f"fitted_{number}", tensor)
        own = (lambda x: x) if self.network is None else unwrapped(self.network).forward
        self._signature = inspect.signature(own)
        self.requires_grad_(False).train(False)

    def train(self, mode: bool = True) -> Self:
        """Stay in eval mode, whatever a surrounding module does: nothing here is trained."""
        for module in self.modules():
            module.training = False
        return self

    @property
    def forward(self) -> Callable[..., Columns]:  # type: ignore[override]
        """A function with the network's own signature, which exporters read."""

        def forward(*args: Any, **kwargs: Any) -> Columns:
            if len(args) == 1 and not kwargs and isinstance(args[0], Tensor):
                return self.answer(args[0])
            return self.answer(self._reader.signature.bound(args, kwargs))

        if not torch.compiler.is_dynamo_compiling():
            forward.__signature__ = self._signature  # type: ignore[attr-defined]
        return forward

    def answer(self, x: Inputs) -> Columns:
        """The outputs for inputs that are already bound to the network's arguments."""
        fitted, buffers = self._fitted, self._buffers.values()
        if any(now is not then for now, then in zip(buffers, self._tensors, strict=True)):
            fitted = self._from_buffers()  # An exporter has put its own tensors in their place.
        if not torch.compiler.is_compiling() and rounds_products():
            fitted = mapped(fitted, lambda t: double(t) if t.is_floating_point() else t)
        place, reader = Place(fitted.anchor.dtype, fitted.anchor.device), self._reader
        with without_autocast():
            return fitted.outputs(Batch(reader.cast(x), reader.networks, reader, place, place))

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        """This is how `to`, `double` and the like replace the buffers."""
        super()._apply(fn, recurse)
        self._fitted, self._tensors = self._from_buffers(), list(self.buffers(recurse=False))
        return self

    def _from_buffers(self) -> Fitted:
        buffers: list[Any] = list(self._buffers.values())[::-1]
        found: Fitted = mapped(self._fitted, lambda _: single(buffers.pop()))
        return found


def _fitted(predictor: Predictor, level: float | None) -> Fitted:
    reader, calibration = predictor.reader, predictor.about().calibration
    place = reader.place()
    if reader.networks and place.dtype == torch.float64 and rounds_products():
        place = Place(single(next(reader.networks[0].parameters())).dtype, place.device)
    p_values = None if isinstance(calibration, str) else calibration.p_values
    thresholds = None
    if level is not None:
        classes = predictor.likelihood.class_count(reader.schema.outputs)
        thresholds = place(coverage_in(calibration, "decisions").thresholds(level, classes))
    formula = predictor.formula(place, place)
    fitted = Fitted(place(torch.empty(0)), formula, placed(p_values, place), thresholds)
    device = place.device if reader.networks else reader.device
    has_float64 = Place(place.dtype, device).widened().device == device
    if not has_float64 and any(t.dtype == torch.float64 for t in tensors_of(fitted)):
        raise TypeError(
            f"A GP's module computes in float64, which {device.type} lacks: "
            'use model.to("cpu").module(), or predict().'
        )
    return fitted
