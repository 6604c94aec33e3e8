"""What every model shares: batched prediction, the module, all-or-nothing fitting, saving."""

from __future__ import annotations

import copy
import itertools
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from rgpr._core import progress
from rgpr._core.arguments import choice, count, warn
from rgpr._core.constants import Constants, being_transformed
from rgpr._core.information import Information
from rgpr._core.outputs import Outputs, monte_carlo, probit
from rgpr._core.precision import result, widening
from rgpr._data import batches, nested
from rgpr._data.nested import Inputs
from rgpr._data.seen import Seen
from rgpr._network.fingerprint import Fingerprint
from rgpr._network.modes import Evaluating
from rgpr._network.module import Shipped
from rgpr._network.running import require_finite_weights
from rgpr._storage import file
from rgpr.decisions import conformal
from rgpr.posteriors.intake import Intake
from rgpr.prediction import UNCALIBRATED, Prediction, doubt, joined, misfit

_ONE_AT_A_TIME = threading.RLock()  # for models that may not be safe in threads
_FEWEST_SAVED = 4  # distinct training rows, of which a file holds the mean and the spread
_REVISIONS = itertools.count(1)
_NEEDS_FENCE = "That takes the fence of radial taps: use rgpr.fit, or RGPR(base, taps='radial')."
_NO_GRADIENT = "predict() has no gradient. For one, call model.module()"


class Answer(NamedTuple):
    """A model's distribution over the outputs of one batch."""

    outputs: Outputs  # the base method's
    variance: Tensor  # (n, outputs), with the residual
    residual: Tensor | None = None  # (n, 1)
    added: Tensor | None = None  # the same in each output's unit: (n, outputs) or (n, 1)
    by_tap: dict[str, Tensor] | None = None
    novelty: Tensor | None = None  # (n,), if the model has a score of its own


class Model(ABC):
    """The interface of base methods and of RGPR."""

    likelihood: str
    single_pass: bool = False
    thread_safe: bool = False
    # The attributes that `save` stores. Their names are part of the file format.
    _ARGUMENTS: ClassVar[tuple[str, ...]] = ()  # passed to the constructor when loading
    _STATE: ClassVar[tuple[str, ...]] = ("_tuned", "_calibration", "_calibrated_for")  # set later
    _tuned = False
    _fingerprints: tuple[Fingerprint, ...] = ()  # of `_relied_on`, when the model was fitted
    _calibration: Constants | None = None
    _calibrated_at: object = None  # the `settings` for which it holds
    _calibrated_for: list[Any] | None = None  # the link and the samples, if they are known
    _seen: Seen | None = None  # the training rows, unless the model was loaded from a file
    _DETECTS: ClassVar[bool] = False  # whether its novelty is sure to be high far from the data
    _noise: Constants | None = None  # of a regression, in the copy that becomes a module
    _revision = 0  # changes with every fit and every tuning

    def __repr__(self) -> str:
        """The class and its settings."""
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in self._ARGUMENTS)
        return f"{type(self).__name__}({settings})"

    def predict(
        self,
        x: batches.Data,
        link: str = "probit",
        samples: int | None = None,
        seed: int = 0,
        *,
        batch_size: int = batches.BATCH_SIZE,
    ) -> Prediction:
        """Predict for every row of `x`. Several threads may do so at once.

        Args:
            x: Inputs, or any data that `fit` takes.
            link: How class probabilities are made: "probit" integrates the residual in closed
                form, "mc" samples it (Algorithm 1). Regression needs no link.
            samples: How many weight samples, dropout masks or Monte Carlo draws to use. By
                default a sampled base uses its own number, and "mc" on a Gaussian base 100.
            seed: Decides every random number.
            batch_size: The most rows that pass through the network at once.

        Examples:
            >>> model.predict(x).probs.shape
            torch.Size([300, 3])
        """
        self.require_ready("predict()")
        if being_transformed():
            raise RuntimeError(f"{_NO_GRADIENT}, which torch.func can transform.")
        recording = torch.is_grad_enabled()

        def read(intake: Intake) -> Iterator[Inputs]:
            for batch in batches.inputs(x, batch_size, intake.schema, predicting=True):
                if recording and any(t.requires_grad for t in nested.named(batch).values()):
                    warn(f"The inputs require a gradient, but {_NO_GRADIENT}; else detach them.")
                yield intake.accept(batch) if len(batch) else batch

        return self.predict_on(read(self.intake), link, samples, seed)

    def calibrate(
        self, held_out: batches.Data, *, link: str = "probit", samples: int | None = None
    ) -> Self:
        """Make `p_value`, `sets` and `interval` hold their levels, by split conformal prediction.

        The levels hold on average over inputs that come from the same source as `held_out`. Do this
        last: any later change of the model undoes it. A base method alone gets no p-values.

        Args:
            held_out: Inliers with targets, which no training, fitting or tuning has seen. A level
                of 90 % needs 9 rows and a p-value 19, and 1,000 make them exact to about a point.
            link: The one with which `predict` is to give decisions.
            samples: Likewise.

        Examples:
            >>> base = rgpr.LastLayerLaplace(network).fit(train)
            >>> calibrated = rgpr.RGPR(base).fit(train).calibrate(validation)
            >>> calibrated.predict(x).p_value.shape
            torch.Size([300])
        """
        self._require_current("calibrate()")
        found, targets = self._predict_examples(self.held_out(held_out), link, samples)
        self.calibrate_on(found, targets, link, samples)
        return self

    def distance(self, x: batches.Data) -> Tensor:
        """Each input's distance from the data's centre, (n,); 1 is the farthest training input."""
        raise TypeError(f"{self!r} has no distance(). {_NEEDS_FENCE}")

    def radius(self, confidence: float) -> float:
        """A distance from which on no input, however it is chosen, gets a higher confidence."""
        raise TypeError(f"{self!r} cannot be certified. {_NEEDS_FENCE}")

    def module(self) -> nn.Module:
        """The model as a `torch.nn.Module`, to differentiate, export, or call from many threads.

        It takes the network's own arguments, and returns a dict of tensors on its device: `mean`,
        `variance`, a classifier's `probs`, `novelty` and, after `calibrate`, `p_value`. It has its
        own frozen copy of the network. Base methods that need several passes have no module.

        Examples:
            >>> sorted(model.module()(x))
            ['mean', 'novelty', 'p_value', 'probs', 'variance']
        """
        self._require_current("module()")
        with Evaluating(*self.intake.networks):
            slim, network, device = self.for_shipping()
            scores = self._decisions(self._drawing("probit", None))
            slim._calibration = slim._seen = None
            if not isinstance(scores, str) and "novelty" in scores:
                slim._calibration = Constants({"novelty": scores["novelty"]})
            slim._noise = None if self.noise_std is None else Constants({"noise": self.noise_std})
            return Shipped(slim._module_outputs, network, device)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted model, without the network, to a safetensors file for `rgpr.load`.

        Args:
            path: The file. One that is there already is replaced only if it is a saved model, and
                only once the new one is whole.

        Examples:
            >>> model.save("uncertainty.safetensors")
        """
        self._require_current("save()")
        if any(len(seen) < _FEWEST_SAVED for seen in self.training_rows()):
            raise ValueError(
                f"The model was fitted on fewer than {_FEWEST_SAVED} distinct rows, so its file "
                "would give them away: fit it on more."
            )
        file.write(path, self.entry(), [Fingerprint.of(each) for each in self.intake.networks])

    @abstractmethod
    def to(self, device: str | torch.device) -> Self:
        """Compute on `device` from now on. The model moves a copy of the network, not yours."""

    @property
    @abstractmethod
    def noise_std(self) -> Tensor | None:
        """The observation noise of a regression, (outputs,); None for a classifier."""

    # What follows is for rgpr's own parts, and is no more public than if it had an underscore.

    @property
    @abstractmethod
    def intake(self) -> Intake:
        """What reads and checks data for the user's networks."""

    @abstractmethod
    def require_ready(self, action: str) -> None:
        """Refuse `action` unless the model can predict."""

    @abstractmethod
    def for_shipping(self) -> tuple[Self, nn.Module | None, torch.device]:
        """A copy with only what a prediction needs, its one network, and its device."""

    def predict_on(
        self,
        inputs: Iterable[Inputs],
        link: str = "probit",
        samples: int | None = None,
        seed: int = 0,
    ) -> Prediction:
        """`predict`, for batches that the intake has accepted."""
        sampling = choice("link", link, ("probit", "mc")) == "mc"
        samples = None if samples is None else count("samples", samples)
        seed = count("seed", seed, minimum=0)
        generator = torch.Generator().manual_seed(seed) if sampling else None
        if stale := self.staleness(thorough=False):
            raise _outdated(stale, "predict()")
        intake, parts = self.intake, []
        with (
            nullcontext() if self.thread_safe else _ONE_AT_A_TIME,
            Evaluating(*intake.networks),
            progress.Task("Predicting"),
        ):
            for x in inputs:
                rows = x if len(x) else intake.accept(intake.stand_in(x))
                parts.append(self._predict_batch(intake.sent(rows), samples, seed, generator))
            scores = self._decisions(self._drawing(link, samples))
            found = replace(joined(parts), _calibration=scores)
        return found if len(x) else found[:0]

    def predict_examples(self, data: batches.Data) -> tuple[Prediction, Tensor]:
        """The prediction and the targets, from one reading, so that a loader may shuffle."""
        return self._predict_examples(self.intake.examples(data), "probit", None)

    def training_rows(self) -> list[Seen]:
        """Those that the model and its parts were fitted on."""
        return [] if self._seen is None else [self._seen]

    def held_out(self, data: batches.Data) -> Iterator[tuple[Inputs, Tensor]]:
        """Checked examples from which to take levels or a noise. They must not be training rows."""
        examples = self.intake.examples(data)
        for seen in self.training_rows():
            examples = seen.new(examples)
        return examples

    def calibrate_on(
        self,
        prediction: Prediction,
        targets: Tensor,
        link: str = "probit",
        samples: int | None = None,
    ) -> None:
        """`calibrate`, given the prediction for the held-out rows."""
        novelty = prediction.novelty if self._DETECTS else None
        self._calibration = conformal.calibration(novelty, misfit(prediction, targets))
        self._calibrated_at, self._calibrated_for = self.settings(), self._drawing(link, samples)
        self._note_weights()

    def settings(self) -> object:
        """A value that changes whenever the predictions do."""
        return self._revision

    def staleness(self, *, thorough: bool) -> str:
        """How the model has been overtaken, if it has."""
        for fingerprint, network in zip(self._fingerprints, self._relied_on(), strict=False):
            if fingerprint.outdated(network, thorough=thorough):
                return f"The network's weights have changed since {type(self).__name__} was fitted"
        return ""

    def entry(self) -> file.Entry:
        """What a file stores."""
        name = type(self).__name__
        if not type(self).__module__.startswith("rgpr."):
            raise TypeError(
                f"A {name} cannot be saved, since loading builds only rgpr's own base methods: "
                "fit it again where you need it."
            )
        arguments = {key: getattr(self, key) for key in self._ARGUMENTS}
        state = {key: getattr(self, key) for key in self._STATE}
        state["_calibration"] = None if isinstance(self._decisions(), str) else self._calibration
        return file.Entry(name=name, arguments=arguments, state=state, base=None)

    def restore(self, state: dict[str, Any]) -> None:
        """Take back the state of an `entry`."""
        vars(self).update({name: state[name] for name in self._STATE})

    def restored(self) -> None:
        """The state is complete, and the calibration in it holds."""
        self._calibrated_at = self.settings()

    @abstractmethod
    def _answer(self, x: Inputs, samples: int | None, seed: int) -> Answer: ...

    @abstractmethod
    def _relied_on(self) -> list[nn.Module]:
        """The networks for whose present weights the fitted state holds."""

    def _predict_examples(
        self, examples: Iterable[tuple[Inputs, Tensor]], link: str, samples: int | None
    ) -> tuple[Prediction, Tensor]:
        targets = []

        def inputs() -> Iterator[Inputs]:
            for x, y in examples:
                targets.append(y)
                yield x

        return self.predict_on(inputs(), link, samples), torch.cat(targets)

    def _drawing(self, link: str, samples: int | None) -> list[Any]:
        """These two arguments of `predict`, as far as they change the scores."""
        link = link if self.likelihood == "classification" else "probit"
        drawn = samples is not None and (link == "mc" or not self.single_pass)
        return [link, count("samples", samples) if drawn else None]

    def _decisions(self, drawing: list[Any] | None = None) -> Constants | str:
        """The calibration, if it holds for predictions made in that way, or how to get one."""
        if self._calibration is None:
            return UNCALIBRATED
        if self._calibrated_at != self.settings():
            return f"the model has changed since it was calibrated, so {UNCALIBRATED}"
        if drawing and self._calibrated_for and drawing != self._calibrated_for:
            link, samples = self._calibrated_for
            return f"the model was calibrated with {link=} and {samples=}, so predict with those"
        return self._calibration

    def _predict_batch(
        self, x: Inputs, samples: int | None, seed: int, generator: torch.Generator | None
    ) -> Prediction:
        answer, finite = widening(
            lambda: self._answer(x, samples, seed), lambda a: a.outputs.mean + a.variance
        )
        outputs, mean, variance, probs = answer.outputs, answer.outputs.mean, answer.variance, None
        residual = (
            mean.new_zeros(len(mean)) if answer.residual is None else answer.residual.view(-1)
        )
        if self.likelihood == "classification" and generator is None:
            probs = probit(outputs, answer.residual)
        elif self.likelihood == "classification" and generator is not None:
            probs = monte_carlo(outputs, residual, samples, generator)
        novelty, by_tap = (
            None if answer.novelty is None else result(answer.novelty),
            answer.by_tap or {},
        )
        if not finite:  # rows that overflowed get their limit
            for network in self.intake.networks:
                require_finite_weights(network)
            lost = ~(mean.isfinite() & variance.isfinite()).all(dim=1, keepdim=True)
            mean, variance = mean.nan_to_num(0, 0, 0), variance.masked_fill(lost, torch.inf)
            residual = residual.nan_to_num(torch.inf, torch.inf)
            probs = None if probs is None else probs.masked_fill(lost, 1 / probs.shape[1])
            novelty = None if novelty is None else novelty.masked_fill(lost[:, 0], torch.inf)
            by_tap = {name: each.nan_to_num(torch.inf, torch.inf) for name, each in by_tap.items()}
        noise = None if self.noise_std is None else self.noise_std.clone()
        information = (Information(outputs, answer.added, noise),)
        columns = mean.contiguous(), variance.contiguous(), residual.contiguous()
        return Prediction(*columns, probs, noise, by_tap, novelty, _information=information)

    def _module_outputs(self, x: Inputs) -> dict[str, Tensor]:
        """The same arithmetic for the module, which reaches the limit without a branch."""
        plain = isinstance(x, Tensor) and x.is_floating_point()
        answer = self._answer(x if plain else self.intake.cast(x), None, 0)
        largest = torch.finfo(answer.variance.dtype).max
        variance, novelty = answer.variance.nan_to_num(largest, largest), answer.novelty
        found = {"mean": answer.outputs.mean.nan_to_num(0, 0, 0), "variance": variance}
        if self._noise is None:
            probs = probit(answer.outputs, answer.residual)
            found["probs"] = probs.nan_to_num(1 / probs.shape[1])
        elif novelty is None:
            novelty = (variance / self._noise.like("noise", variance).square()).mean(dim=1)
        found["novelty"] = (
            doubt(found["probs"])
            if novelty is None
            else novelty.to(variance.dtype).nan_to_num(largest, largest)
        )
        if self._calibration is not None:
            found["p_value"] = conformal.p_values(self._calibration, found["novelty"])
        return found

    @contextmanager
    def _updating(self, label: str) -> Iterator[Self]:
        """Yield a draft, whose attributes become this model's only if the block succeeds."""
        draft = copy.copy(self)
        with Evaluating(*self.intake.networks), progress.Task(f"{label} {type(self).__name__}"):
            yield draft
        draft._revision = next(_REVISIONS)
        vars(self).update(vars(draft))

    def _note_weights(self) -> None:
        self._fingerprints = tuple(map(Fingerprint.of, self._relied_on()))

    def _require_current(self, action: str) -> None:
        self.require_ready(action)
        if stale := self.staleness(thorough=True):
            raise _outdated(stale, action)


def _outdated(cause: str, action: str) -> RuntimeError:
    return RuntimeError(f"{cause}. Before {action}, fit it again or restore those weights.")
