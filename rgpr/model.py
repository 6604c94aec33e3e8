"""What can be done with every model beside predicting: calibrating, exporting and saving it."""

from __future__ import annotations

import copy
import itertools
import os
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from rgpr import onnx_file
from rgpr._core.constants import Constants
from rgpr._core.context import evaluating
from rgpr._core.rare import FEWEST
from rgpr._passes import positions
from rgpr._passes.data import batches
from rgpr._passes.data.nested import Inputs
from rgpr._passes.data.seen import Seen
from rgpr._passes.network.fingerprint import Fingerprint
from rgpr._storage import file
from rgpr.calibrating import calibration
from rgpr.decisions.conformal import Conformal
from rgpr.exported import ExportedModel
from rgpr.prediction import Prediction, with_targets
from rgpr.predictor import Predictor

NEEDS_FENCE = "That takes the fence of radial taps: use rgpr.fit, or RGPR(base, taps='radial')."
_REVISIONS = itertools.count(1)


class Model(Predictor):
    """The interface of base methods and of RGPR."""

    # The attributes that `save` stores. Their names are part of the file format.
    _ARGUMENTS: ClassVar[tuple[str, ...]] = ()  # passed to the constructor when loading
    _STATE: ClassVar[tuple[str, ...]] = ("_tuned", "_calibration", "_calibrated_for")  # set later
    _DETECTS: ClassVar[bool] = False  # whether its novelty is sure to be high far from the data
    _tuned = False
    _seen: Seen | None = None  # the training rows, unless the model was loaded from a file

    def __repr__(self) -> str:
        """The class and its settings."""
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in self._ARGUMENTS)
        return f"{type(self).__name__}({settings})"

    def calibrate(
        self, held_out: batches.Data, *, link: str = "probit", samples: int | None = None
    ) -> Self:
        """Make `p_value`, `sets` and `interval` hold their levels, by split conformal prediction.

        The levels hold on average over inputs that come from the same source as `held_out`. Do this
        last: any later change of the model undoes it. A base method alone gets no p-values.

        Args:
            held_out: Inliers which no training, fitting or tuning has seen. Without targets they
                give p-values alone. A level of 90 % needs 9 rows and a p-value 19, and 1,000 make
                them exact to about a point.
            link: The one with which `predict` is to give decisions.
            samples: Likewise.

        Returns:
            The model itself.

        Raises:
            ValueError: If these are training rows, or if a base method alone gets no targets.

        Examples:
            >>> base = rgpr.LastLayerLaplace(network).fit(train)
            >>> calibrated = rgpr.RGPR(base).fit(train).calibrate(validation)
            >>> calibrated.predict(x).p_value.shape
            torch.Size([300])
        """
        self._require_ready("calibrate()")
        with self._updating("Calibrating", revised=False) as draft:
            draft._fix_networks()
            examples = draft._held_out(held_out, optional=True)
            found, y, owners = draft._predict_examples(examples, link, samples, for_drift=True)
            if y is not None and self._family.HAS_CLASSES:
                counts = y != self._reader.schema.ignore_index
                inputs = len(owners[counts].unique())
                self._family.check_labels(found.mean[counts], y[counts], inputs)
            draft._calibrate_on(found, y, owners, link, samples)
        return self

    def distance(self, x: batches.Data) -> Tensor:
        """Each input's distance from the data's centre, (n,); 1 is the farthest training input."""
        raise TypeError(f"{self!r} has no distance(). {NEEDS_FENCE}")

    def radius(self, confidence: float) -> float:
        """A distance from which on no input, however it is chosen, gets a higher confidence."""
        raise TypeError(f"{self!r} cannot be certified. {NEEDS_FENCE}")

    def module(self, level: float | None = None) -> nn.Module:
        """The model as a `torch.nn.Module`, to differentiate, export, or call from many threads.

        It takes the network's own arguments, and returns a dict of tensors on its device: `mean`,
        `variance`, a classifier's `probs`, `novelty` and, after `calibrate`, `p_value`. It has its
        own frozen copy of the network. Base methods that need several passes have no module.

        Args:
            level: Adds the decisions at this level: `labels`, `confidence` and `sets`, or for a
                regression `lower` and `upper`.

        Raises:
            TypeError: If the base method needs several passes of a network.
            RuntimeError: If there is a `level`, but the model was not calibrated with targets.

        Examples:
            >>> sorted(model.module()(x))
            ['mean', 'novelty', 'p_value', 'probs', 'variance']
        """
        return self._module("module()", level)

    def export(
        self, path: str | os.PathLike[str], x: batches.Data, level: float | None = 0.9
    ) -> None:
        """Write the network and the model to one ONNX file. It needs the extra `onnx`.

        The file takes any number of rows, and texts of any length. Its inputs have the names of the
        network's arguments, and its outputs those of `module(level)`.

        Args:
            path: The file. One that is there already is replaced only if `export` wrote it.
            x: Some inputs, in any form that `predict` takes. They show the shapes and the types,
                and are not stored.
            level: Of the sets or intervals, if the model was calibrated with targets.

        Raises:
            FileExistsError: If `path` is a file of another kind.
            RuntimeError: If ONNX Runtime does not agree with the network. Nothing is written then.

        Examples:
            >>> model.export("model.onnx", x, level=0.9)
        """
        scores, reader = self._decisions(self._drawing("probit", None)), self._reader
        decides = not isinstance(scores, str) and "nonconformity" in scores
        level = level if decides else None
        module = self._module("export()", level)
        self._require_discreet()
        with evaluating():
            first, _ = next(batches.to_predict(x, 3, reader.schema))
            if not len(first):
                raise ValueError("export() needs at least one row of inputs in x.")
            next(reader.accepted([first]))
            name = next(iter(reader.schema.signature.positional), "x")
            about = {"likelihood": self.likelihood, "classes": self.classes, "level": level}
            onnx_file.write(path, module, first, name, about)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted model, without the network, to a safetensors file for `rgpr.load`.

        Args:
            path: The file. One that is there already is replaced only if it is a saved model, and
                only once the new one is whole.

        Raises:
            FileExistsError: If `path` is a file of another kind.
            ValueError: If the file would give training rows away.

        Examples:
            >>> model.save("uncertainty.safetensors")
        """
        self._require_ready("save()")
        self._require_discreet()
        networks, schema, _ = self._reader
        with evaluating():
            file.write(path, self._entry(), [Fingerprint.of(each, schema) for each in networks])

    @abstractmethod
    def to(self, device: str | torch.device) -> Self:
        """Compute on `device` from now on. The model moves a copy of the network, not yours."""

    @abstractmethod
    def _for_export(self) -> tuple[Self, nn.Module | None, torch.device]:
        """A copy with only what a prediction needs, its one network, and its device."""

    def _fix_networks(self) -> None:
        """Something is about to be learnt, so stop following changes of the user's networks."""

    # Exporting

    def _module(self, action: str, level: float | None) -> ExportedModel:
        self._require_ready(action)
        with evaluating():
            slim, network, device = self._for_export()
            scores, ranks = self._decisions(self._drawing("probit", None)), None
            if not isinstance(scores, str) and "novelty" in scores:
                ranks = scores.for_p_values()
            fixed = {} if self.noise_std is None else {"noise": self.noise_std}
            if level is not None:
                scores = with_targets(scores, "decisions")
                fixed["thresholds"] = (
                    scores.class_thresholds(level, self._reader.schema.class_count)
                    if self._family.HAS_LOGITS
                    else scores.threshold(level)
                )
            slim._calibration = slim._seen = None
            outputs = partial(slim._module_outputs, ranks, Constants(fixed))
            return ExportedModel(outputs, network, device)

    def _module_outputs(
        self, ranks: Conformal | None, fixed: Constants, x: Inputs
    ) -> dict[str, Tensor]:
        """The same columns for the module, in which the largest float stands for infinity."""
        answer = self._answer(self._reader.cast(x), None, 0)
        noise = fixed.like("noise", answer.variance) if "noise" in fixed else None
        found = answer.columns(self._family, noise, torch.finfo(answer.variance.dtype).max)
        if ranks is not None:
            found["p_value"] = ranks.p_values(found["novelty"], found["mean"])
        if "thresholds" in fixed:
            thresholds = fixed.like("thresholds", answer.variance)
            found |= answer.decisions(self._family, found, noise, thresholds)
        shape, grid = self._reader.schema.output_shape, answer.outputs._grid
        return {name: positions.arranged(each, shape, grid) for name, each in found.items()}

    # Decisions

    def _training_rows(self) -> list[Seen]:
        """Those that the model and its parts were fitted on."""
        return [] if self._seen is None else [self._seen]

    def _held_out(
        self, data: batches.Data, *, optional: bool = False
    ) -> Iterator[tuple[Inputs, Tensor]]:
        """Checked examples from which to take levels or a noise. They must not be training rows."""
        examples = self._reader.examples(data, optional=optional)
        for seen in self._training_rows():
            examples = seen.new(examples)
        return examples

    def _calibrate_on(
        self,
        found: Prediction,
        targets: Tensor | None,
        owners: Tensor,
        link: str = "probit",
        samples: int | None = None,
    ) -> None:
        """`calibrate`, given the prediction for the held-out rows, and the input of each."""
        ignored = self._reader.schema.ignore_index
        self._calibration = calibration(
            found, targets, owners, ignored=ignored, detects=self._DETECTS
        )
        self._calibrated_at, self._calibrated_for = self._settings(), self._drawing(link, samples)

    # Changing and storing

    def _require_discreet(self) -> None:
        """Refuse to write a file that would give training rows away."""
        if any(len(seen) < FEWEST for seen in self._training_rows()):
            raise ValueError(
                f"The model was fitted on fewer than {FEWEST} distinct rows, so its file "
                "would give them away: fit it on more."
            )

    @contextmanager
    def _updating(self, label: str, *, revised: bool = True) -> Iterator[Self]:
        """Yield a draft, whose attributes become this model's only if the block succeeds."""
        draft = copy.copy(self)
        with evaluating(f"{label} {type(self).__name__}"):
            yield draft
        draft._revision = next(_REVISIONS) if revised else draft._revision
        vars(self).update(vars(draft))

    def _entry(self) -> file.Entry:
        """What a file stores."""
        name = type(self).__name__
        if not type(self).__module__.startswith("rgpr."):
            raise TypeError(
                f"A {name} cannot be saved, since loading builds only rgpr's own base methods: "
                "fit it again where you need it."
            )
        arguments = {key: getattr(self, key) for key in self._ARGUMENTS}
        state = {key: getattr(self, key) for key in self._STATE}
        scores = self._decisions()
        state["_calibration"] = None if isinstance(scores, str) else scores.anonymous()
        return file.Entry(name=name, arguments=arguments, state=state, base=None)

    def _restore(self, state: dict[str, Any]) -> None:
        """Take back the state of an `_entry`."""
        vars(self).update({name: state[name] for name in self._STATE})
        self._calibration = self._calibration and Conformal(self._calibration)
