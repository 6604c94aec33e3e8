"""What every model can do. A model is a thin handle, which swaps its `Predictor` as it learns."""

import os
from abc import ABC, abstractmethod
from typing import Self

import torch
from torch import Tensor, nn

from rgpr.files import onnx_file, saving
from rgpr.intake.data.batches import Data
from rgpr.module import ModelModule
from rgpr.prediction import Prediction
from rgpr.predictor import NO_GRADIENT, Drawing, Predictor
from rgpr.records import joined
from rgpr.torch_settings import being_transformed, shielded

NEEDS_FENCE = "That takes the fence of radial taps: use rgpr.fit, or RGPR(base, taps='radial')."


class Model(ABC):
    """The interface of base methods and of RGPR."""

    predictor: Predictor
    likelihood: str | None
    single_pass: bool = False
    thread_safe: bool = False

    def __repr__(self) -> str:
        try:
            predictor = self.ready("predict()")
        except RuntimeError as error:
            return f"{self.as_call()}\n  {error}"
        return f"{self.as_call()}\n{predictor.about().described(predictor.reader.schema.outputs)}"

    @abstractmethod
    def as_call(self) -> str:
        """The class with its settings, in one line."""

    @abstractmethod
    def ready(self, action: str) -> Predictor:
        """The predictor as it is now. If there is none yet, `action` is refused."""

    @abstractmethod
    def saved(self) -> saving.Saved:
        """What a file stores."""

    @abstractmethod
    def to(self, device: str | torch.device) -> Self:
        """Compute on `device` from now on. The model moves a copy of the network, not yours."""

    def predict(
        self,
        x: Data,
        link: str = "probit",
        samples: int | None = None,
        seed: int = 0,
        *,
        batch_size: int | None = None,
    ) -> Prediction:
        """Predict for every row of `x`. Several threads may do so at once.

        Args:
            x: Inputs, or any data that `fit` takes.
            link: How class probabilities are made: "probit" integrates the residual in closed
                form, "mc" samples it (Algorithm 1). Regression needs no link.
            samples: How many weight samples, dropout masks or Monte Carlo draws to use. By
                default a sampled base uses its own number, and "mc" on a Gaussian base 100.
            seed: Decides every random number.
            batch_size: The most rows that pass through the network at once. By default that is
                128, and up to 8,192 for a small network.

        Returns:
            A `Prediction` with one row for each input, in their order.

        Raises:
            ValueError: If the inputs hold NaN, or do not fit the network.
            RuntimeError: If the model is not fitted yet.

        Examples:
            >>> model.predict(x).probs.shape
            torch.Size([300, 3])
        """
        predictor, recording = self.ready("predict()"), torch.is_grad_enabled()
        if being_transformed():
            raise RuntimeError(f"{NO_GRADIENT}, which torch.func can transform.")
        how = Drawing.checked(link, samples, seed)
        with shielded():
            return predictor.predict(x, how, batch_size, warns=recording)

    def calibrate(
        self, held_out: Data, *, link: str = "probit", samples: int | None = None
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
        predictor, how = self.settled("calibrate()"), Drawing.checked(link, samples, 0)
        with shielded():
            rows = predictor.reader.rows(
                held_out, "Calibrating", batch_size=predictor.usual_batch()
            )
            examples = predictor.held_out(rows)
            found = joined([part for *_, part in predictor.sampled(examples, how, for_drift=True)])
            predictor.check_labels(found.columns["mean"], found.targets, found.inputs)
            self.predictor = predictor.calibrated(found, how)
        return self

    def settled(self, action: str) -> Predictor:
        """The predictor, in a form that no longer follows changes of the user's networks."""
        return self.ready(action)

    def distance(self, x: Data) -> Tensor:
        """Each input's distance from the data's centre, (n,); 1 is the farthest training input."""
        raise TypeError(f"{self.as_call()} has no distance(). {NEEDS_FENCE}")

    def radius(self, confidence: float) -> float:
        """A distance from which on no input, however it is chosen, gets a higher confidence."""
        raise TypeError(f"{self.as_call()} cannot be certified. {NEEDS_FENCE}")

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
        predictor = self.exportable("module()")
        with shielded():
            return ModelModule(predictor, level)

    @abstractmethod
    def exportable(self, action: str) -> Predictor:
        """The predictor, if it can become a module."""

    def export(self, path: str | os.PathLike[str], x: Data, level: float | None = 0.9) -> None:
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
        predictor = self.exportable("export()")
        saving.require_discreet(predictor)
        with shielded():
            onnx_file.write(path, predictor, x, level)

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
        predictor = self.ready("save()")
        saving.require_discreet(predictor)
        with shielded():
            saving.write(path, self.saved(), predictor)
