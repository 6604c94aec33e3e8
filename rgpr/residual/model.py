"""RGPR: a base method plus the prior variance of infinitely many ReLU features."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from rgpr.bases.method import BaseMethod
from rgpr.checks import choice, count, positive, warn
from rgpr.decisions.calibration import UNCALIBRATED
from rgpr.files.saving import Saved
from rgpr.intake.data.batches import Data, repeatable
from rgpr.intake.data.probe import probe_inputs
from rgpr.intake.network.fingerprint import Fingerprint
from rgpr.intake.taps.choosing import checked_layers
from rgpr.model import Model
from rgpr.predictor import Predictor
from rgpr.residual import fitting
from rgpr.residual.kernel_sum import KernelSums
from rgpr.residual.space_sums import SPACES
from rgpr.residual.tunable import Tunable, Variance
from rgpr.torch_settings import shielded


class RGPR(Model):
    """Adds Σₗ σₗ²·k(hₗ, hₗ) to the variance of each of a base method's outputs (equation 8).

    k is the double-sided cubic spline kernel and hₗ the activations at tap l. The sum grows with
    the cube of the distance from the data, so a classifier's confidence falls to 1/C there.

    Args:
        base: A fitted base method. It is never changed.
        layers: The taps: "input", "features" (the input of the last linear layer) and names of
            modules, for their outputs. None takes the inputs and the features, and between them
            four blocks of a transformer, the end of each stage of a CNN, or each hidden layer of
            an MLP. Token ids are never tapped. After `fit` it shows the choice.
        variance: σ², as one number or one per tap. "auto" gives the taps equal shares that add,
            on average over the fitted data, 0.1 to the logit variance; in regression 2 % of
            each output's variance under the base, or up to 1 % of the noise's if that is tiny.
        taps: What the kernel sees: "standardized" activations as in the paper's experiments,
            "raw" ones as in its formulas, or one of this project's extensions: "whitened" ones, or
            the one distance of "radial", which `rgpr.fit` uses. That has a single σ².

    Examples:
        >>> base = rgpr.LastLayerLaplace(network).fit(train)
        >>> paper = rgpr.RGPR(base, variance=1.0).fit(train)
        >>> round(paper.predict(1e9 * x).confidence.max().item(), 2)  # 1/C, for three classes
        0.33
    """

    _built_on: Predictor | None = None  # The base's predictor, as our own last saw it.

    def __init__(
        self,
        base: BaseMethod,
        layers: Sequence[str] | None = None,
        variance: float | Sequence[float] | str = "auto",
        taps: str = "standardized",
    ) -> None:
        if not isinstance(base, BaseMethod):
            raise TypeError(
                f"RGPR takes a base method, not a {type(base).__name__}. Wrap a network first, as "
                "in rgpr.LastLayerLaplace(network).fit(train), or use rgpr.from_laplace."
            )
        self.base, self.likelihood = base, base.likelihood
        self.single_pass, self.thread_safe = base.single_pass, base.thread_safe
        self.taps = choice("taps", taps, [*SPACES, "radial"])
        self._layers = checked_layers(layers)
        self._variance = _checked_variance(variance)
        self._frozen_from: dict[BaseMethod, BaseMethod] = {}  # If `base` is our copy of another.

    def as_call(self) -> str:
        return f"RGPR({self.base.as_call()}, layers={self.layers!r}, taps={self.taps!r})"

    @property
    def layers(self) -> list[str] | None:
        """The names of the taps."""
        if self._built_on is None:
            return self._layers
        return [tap.name for tap in self._residual.plan.taps]

    @property
    def variance(self) -> float | list[float] | str:
        """Each tap's σ² once fitted. Numbers can be assigned without fitting again."""
        return self._variance if self._built_on is None else self._residual.variance

    @variance.setter
    def variance(self, value: float | Sequence[float]) -> None:
        checked = _checked_variance(value)
        if isinstance(checked, str):
            raise ValueError("Only numbers can be assigned: for 'auto', fit a new RGPR.")
        if self._built_on is not None:
            residual = self._residual.with_variance(checked)
            self.predictor = self.predictor.changed(residual=residual, tuned=False)
        self._variance = checked

    @property
    def classes(self) -> list[str] | None:
        """The names of the classes or labels, in the order of the logits, if they are known."""
        return self.base.classes

    @property
    def noise_std(self) -> Tensor | None:
        """The base's observation noise."""
        return self.base.noise_std

    def fit(self, data: Data) -> Self:
        """Learn where the training data lie at each tap. Inputs alone will do.

        Args:
            data: A DataLoader, a Dataset, an iterable of batches, or an `(inputs, targets)` pair.

        Returns:
            The model itself.

        Raises:
            RuntimeError: If the base is not fitted yet.
            ValueError: If a name in `layers` is unknown, or the data do not fit the network.

        Examples:
            >>> rgpr.RGPR(rgpr.PointEstimate(network)).fit(train).layers
            ['input', 'features']
        """
        given = base = self._frozen_from.get(self.base, self.base)
        make_sums: fitting.MakeSums = partial(KernelSums, self.taps)
        if self.taps == "radial":  # This is all that the paper's RGPR knows of the extension.
            from rgpr.extension.radial_sums import RadialSums

            make_sums = RadialSums
        variance = None if isinstance(self._variance, str) else self._variance
        if variance is None or self.taps == "radial":
            data = repeatable(data)
        with shielded():
            predictor = given.settled("RGPR can be fitted on it")
            if predictor is not given.predictor:  # The given one goes on following its network.
                base = copy.copy(given)
                base.predictor = predictor
            predictor = base.ready("fit()")
            residual, rows = fitting.fitted(predictor, data, make_sums, self._layers, variance)
        was_tuned = self._built_on is not None and self.predictor.tuned
        self.base, self._frozen_from = base, {base: given}
        calibration = self.predictor.calibration if self._built_on else UNCALIBRATED
        predictor = replace(predictor, calibration=calibration)
        self.take(predictor.changed(residual=residual, tuned=False), rows)
        if was_tuned:
            warn("fit() has undone RGPR's tuning: call tune() again, or assign model.variance.")
        return self

    def tune(
        self,
        validation: Data,
        outliers: Data | None = None,
        objective: str | None = None,
        *,
        trade_off: float | None = None,
        nll_tolerance: float | None = 0.01,
        seed: int = 0,
    ) -> Self:
        """Choose each tap's σ². The data pass through the network once, a batch at a time.

        Radial taps need no outliers, and rehearse on damaged copies of some rows instead. Their σ²
        raises the validation NLL by at most `nll_tolerance`, and a classifier's by at most 5 %.

        Args:
            validation: Held-out inliers with targets.
            outliers: Inputs to be unsure about; never the ones you evaluate on. By default they
                are made from the validation inputs: the paper's Noise set for images,
                random tokens for texts, and uniform draws within each column's range otherwise.
            objective: "entropy" (eq. 12, the default for classification), "nll" (the only one for
                regression) or "ood" (the NLL − λ·the outliers' mean log-probability).
            trade_off: λ; by default 1 for "entropy" and 0.5 for "ood".
            nll_tolerance: Afterwards, shrink all variances until the validation NLL is at most
                this much above the base's. None turns that off, as in the paper.
            seed: For the default outliers and a sampled base.

        Returns:
            The model itself.

        Raises:
            ValueError: If the objective does not go with the taps or the likelihood.

        Examples:
            >>> base = rgpr.LastLayerLaplace(network).fit(train)
            >>> tuned = rgpr.RGPR(base, taps="whitened").fit(train).tune(validation)
            >>> len(tuned.variance) == len(tuned.layers)  # one σ² for each tap
            True
        """
        predictor, seed = self.ready("tune()"), count("seed", seed, minimum=0)
        fitting.require_one_position(predictor, "tune()")
        with_more = outliers is not None or nll_tolerance is None
        name = self._residual.objective(predictor.likelihood, objective, with_more)
        goal = fitting.checked_goal(predictor.likelihood, name, trade_off, nll_tolerance, seed)
        with shielded():
            residual = self._residual.tuned(predictor, validation, outliers, goal)
        self.predictor = predictor.changed(residual=residual, tuned=True)
        return self

    def distance(self, x: Data) -> Tensor:
        """Each input's distance from the data's centre, (n,); 1 is the farthest training input.

        It is the root mean square of the standardized input, and of several inputs the largest.
        It needs radial taps.

        Args:
            x: Inputs, in any form that `predict` takes.

        Raises:
            TypeError: If the taps are not radial.
            ValueError: If no input is tapped, as for a text.

        Examples:
            >>> round(model.distance(train[0]).max().item(), 3)
            1.0
        """
        predictor = self.ready("distance()")
        with shielded():
            found = self._residual.distance(predictor, x)
        return super().distance(x) if found is None else found

    def radius(self, confidence: float) -> float:
        """A distance from which on no input, however it is chosen, gets a higher confidence.

        It is proved, for the default link. It needs a classifier that ends in a linear layer,
        radial taps, and a base whose mean is the network's own or tempered logits.

        Args:
            confidence: Above 1/C and below 1.

        Raises:
            TypeError: If the taps are not radial, or the base cannot be certified.
            ValueError: If `confidence` is out of range, or the network does not end in a linear
                layer.

        Examples:
            >>> beyond = model.distance(100 * x) >= model.radius(0.4)
            >>> model.predict(100 * x[beyond]).confidence.max().item() <= 0.4
            True
        """
        predictor = self.ready("radius()")
        with shielded():
            found = self._residual.radius(predictor, confidence, type(self.base).__name__)
        return super().radius(confidence) if found is None else found

    def to(self, device: str | torch.device) -> Self:
        """Compute on `device` from now on, with copies of the base and its network.

        Args:
            device: Such as "cpu" or "cuda:1".

        Examples:
            >>> device = "cuda" if torch.cuda.is_available() else "cpu"
            >>> model.to(device).predict(x).probs.device.type  # predictions always come back
            'cpu'
        """
        if self._built_on is not None:
            self.ready("to()")
        given = self._frozen_from.get(self.base, self.base)
        base = copy.copy(self.base).to(device)
        self._frozen_from = {} if given is self.base else {base: copy.copy(given).to(device)}
        self.base = base
        if self._built_on is not None:
            self._build_on(base.ready("to()"))
        return self

    def ready(self, action: str) -> Predictor:
        if self._built_on is None:
            raise RuntimeError(f"RGPR needs fit(train) before {action}")
        base = self.base.ready(action)
        if base is not self._built_on:
            if base.networks[:1] != self.predictor.networks[:1]:
                self._require_same_network(base, action)
            self._build_on(base)
        return self.predictor

    def exportable(self, action: str) -> Predictor:
        predictor = self.ready(action)
        self.base.exportable(action)
        return predictor

    def saved(self) -> Saved:
        arguments = {"layers": self._layers, "variance": self._variance, "taps": self.taps}
        predictor = self.predictor
        calibration = None if isinstance(predictor.calibration, str) else predictor.calibration
        own = Saved("RGPR", arguments, calibration, predictor.tuned)
        return replace(own, residual=predictor.residual, base=self.base.saved())

    def take(self, predictor: Predictor, *rows: Any) -> Self:
        """Be fitted by a predictor that extends the base's, and has seen these training rows."""
        self._built_on, self._rows = self.base.predictor, rows
        all_rows = (*rows, *self._built_on.training_rows)
        self.predictor = replace(predictor, training_rows=all_rows)
        return self

    @property
    def _residual(self) -> Tunable:
        assert isinstance(self.predictor.residual, Tunable)
        return self.predictor.residual

    def _build_on(self, base: Predictor) -> None:
        """Follow a base that has been tuned, fitted again or moved."""
        own = self.predictor
        if self._built_on is None or base.revision is not self._built_on.revision:
            own = own.changed()
        kept = {"residual": own.residual, "calibration": own.calibration, "tuned": own.tuned}
        self.take(replace(base, **kept), *self._rows)  # type: ignore[arg-type]

    def _require_same_network(self, base: Predictor, action: str) -> None:
        with shielded():
            probe = probe_inputs(base.reader.schema)
            old = Fingerprint.of(self.predictor.networks[0], probe)
            same = old.exact == Fingerprint.of(base.networks[0], None).exact
            if not same or not old.same_outputs(base.networks[0], probe):
                raise RuntimeError(
                    "The base's network or its weights have changed since RGPR was fitted. "
                    f"Before {action}, fit RGPR again too."
                )


def _checked_variance(variance: Any) -> Variance | str:
    if isinstance(variance, str):
        return choice("variance", variance, ("auto",))
    if isinstance(variance, Iterable) and getattr(variance, "ndim", 1) > 0:
        return [positive("variance", value, or_zero=True) for value in variance]
    return positive("variance", variance, or_zero=True)
