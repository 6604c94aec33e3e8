"""What every model shares: the one prediction path, all-or-nothing updates, and saving."""

from __future__ import annotations

import copy
import itertools
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from operator import itemgetter
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from rgpr import onnx_file
from rgpr._core.arguments import choice, count, warn
from rgpr._core.constants import Constants
from rgpr._core.context import evaluating
from rgpr._core.precision import widening
from rgpr._passes import positions
from rgpr._passes.data import batches, nested
from rgpr._passes.data.nested import Inputs
from rgpr._passes.data.seen import Seen
from rgpr._passes.network.fingerprint import Fingerprint
from rgpr._passes.network.running import require_finite_weights
from rgpr._passes.positions import Grid
from rgpr._passes.reader import NetworkReader
from rgpr._storage import file
from rgpr.answer import Answer
from rgpr.calibrating import calibration
from rgpr.decisions.conformal import Conformal
from rgpr.exported import ExportedModel
from rgpr.likelihoods import LIKELIHOODS, Likelihood
from rgpr.prediction import UNCALIBRATED, Prediction, joined, with_targets

NEEDS_FENCE = "That takes the fence of radial taps: use rgpr.fit, or RGPR(base, taps='radial')."
_NO_GRADIENT = "predict() has no gradient. For one, call model.module()"
_ONE_AT_A_TIME = threading.RLock()  # for models that may not be safe in threads
_FEWEST_SAVED = 4  # distinct training rows, of which a file holds the mean and the spread
_REVISIONS = itertools.count(1)


class Model(ABC):
    """The interface of base methods and of RGPR. Each only has to give an `Answer` for a batch."""

    likelihood: str | None
    single_pass: bool = False
    thread_safe: bool = False
    # The attributes that `save` stores. Their names are part of the file format.
    _ARGUMENTS: ClassVar[tuple[str, ...]] = ()  # passed to the constructor when loading
    _STATE: ClassVar[tuple[str, ...]] = ("_tuned", "_calibration", "_calibrated_for")  # set later
    _DETECTS: ClassVar[bool] = False  # whether its novelty is sure to be high far from the data
    _tuned = False
    _calibration: Conformal | None = None
    _calibrated_at: object = None  # the `_settings` for which it holds
    _calibrated_for: list[Any] | None = None  # the link and the samples, if they are known
    _seen: Seen | None = None  # the training rows, unless the model was loaded from a file
    _revision = 0  # changes with every fit and every tuning

    def __repr__(self) -> str:
        """The class and its settings."""
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in self._ARGUMENTS)
        return f"{type(self).__name__}({settings})"

    @property
    def classes(self) -> list[str] | None:
        """The names of the classes or labels, in the order of the logits, if they are known."""
        return self._reader.schema.classes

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

        Returns:
            A `Prediction` with one row for each input, in their order.

        Raises:
            ValueError: If the inputs hold NaN, or do not fit the network.
            RuntimeError: If the model is not fitted yet.

        Examples:
            >>> model.predict(x).probs.shape
            torch.Size([300, 3])
        """
        self._require_ready("predict()")
        if _being_transformed():
            raise RuntimeError(f"{_NO_GRADIENT}, which torch.func can transform.")
        recording, reader, empty = torch.is_grad_enabled(), self._reader, False

        def read() -> Iterator[Inputs]:
            nonlocal empty
            for batch in batches.inputs(x, batch_size, reader.schema, predicting=True):
                if recording and any(t.requires_grad for t in nested.named(batch).values()):
                    warn(f"The inputs require a gradient, but {_NO_GRADIENT}; else detach them.")
                empty = not len(batch)
                yield reader.stand_in(batch) if empty else batch

        with evaluating("Predicting"):
            parts = self._predict_batches(reader.accepted(read()), link, samples, seed)
            found = joined([self._shaped(part, batch, grid) for batch, part, grid in parts])
        return found[:0] if empty else found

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
            found = draft._predict_examples(examples, link, samples, for_drift=True)
            draft._calibrate_on(*found, link, samples)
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
            path: The file.
            x: Some inputs, in any form that `predict` takes. They show the shapes and the types,
                and are not stored.
            level: Of the sets or intervals, if the model was calibrated with targets.

        Raises:
            RuntimeError: If ONNX Runtime does not agree with the network. Nothing is written then.

        Examples:
            >>> model.export("model.onnx", x, level=0.9)
        """
        scores, reader = self._decisions(self._drawing("probit", None)), self._reader
        decides = not isinstance(scores, str) and "nonconformity" in scores
        module = self._module("export()", level if decides else None)
        with evaluating():
            first = next(batches.inputs(x, 3, reader.schema, predicting=True))
            if not len(first):
                raise ValueError("export() needs at least one row of inputs in x.")
            next(reader.accepted([first]))
            onnx_file.write(
                path, module, first, next(iter(reader.schema.signature.positional), "x")
            )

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
        if any(len(seen) < _FEWEST_SAVED for seen in self._training_rows()):
            raise ValueError(
                f"The model was fitted on fewer than {_FEWEST_SAVED} distinct rows, so its file "
                "would give them away: fit it on more."
            )
        networks, schema, _ = self._reader
        with evaluating():
            file.write(path, self._entry(), [Fingerprint.of(each, schema) for each in networks])

    @abstractmethod
    def to(self, device: str | torch.device) -> Self:
        """Compute on `device` from now on. The model moves a copy of the network, not yours."""

    @property
    @abstractmethod
    def noise_std(self) -> Tensor | None:
        """The observation noise of a regression, (outputs,); None for a classifier."""

    @property
    @abstractmethod
    def _reader(self) -> NetworkReader:
        """What reads and checks data for the model's networks."""

    @abstractmethod
    def _answer(self, x: Inputs, samples: int | None, seed: int) -> Answer:
        """The distribution over the outputs of one batch."""

    @abstractmethod
    def _require_ready(self, action: str) -> None:
        """Refuse `action` unless the model can predict."""

    @abstractmethod
    def _for_export(self) -> tuple[Self, nn.Module | None, torch.device]:
        """A copy with only what a prediction needs, its one network, and its device."""

    def _fix_networks(self) -> None:  # noqa: B027
        """Something is about to be learnt, so stop following changes of the user's networks."""

    @property
    def _family(self) -> Likelihood:
        return LIKELIHOODS[self.likelihood]

    def _settings(self) -> object:
        """A value that changes whenever the predictions do."""
        return self._revision

    def _module(self, action: str, level: float | None) -> ExportedModel:
        self._require_ready(action)
        with evaluating():
            slim, network, device = self._for_export()
            scores, ranks = self._decisions(self._drawing("probit", None)), None
            if not isinstance(scores, str) and "novelty" in scores:
                ranks = scores.for_p_values()
            fixed = {} if self.noise_std is None else {"noise": self.noise_std}
            if level is not None:
                scores, size = with_targets(scores, "decisions"), self._reader.schema.outputs or 0
                fixed["thresholds"] = (
                    scores.class_thresholds(level, max(size, 1 + self._family.HAS_CLASSES))
                    if self._family.HAS_LOGITS
                    else scores.threshold(level)
                )
            slim._calibration = slim._seen = None
            outputs = partial(slim._module_outputs, ranks, Constants(fixed))
            return ExportedModel(outputs, network, device)

    # Predicting

    def _predict_batches(
        self, inputs: Iterable[Inputs], link: str, samples: int | None, seed: int
    ) -> Iterator[tuple[Inputs, Prediction, Grid | None]]:
        """Each accepted batch, its prediction with a row for every position, and their grid."""
        sampling = choice("link", link, ("probit", "mc")) == "mc"
        samples = None if samples is None else count("samples", samples)
        seed = count("seed", seed, minimum=0)
        generator = torch.Generator().manual_seed(seed) if sampling else None
        scores = self._decisions(self._drawing(link, samples))
        for x in inputs:
            with nullcontext() if self.thread_safe else _ONE_AT_A_TIME:
                answer = partial(self._answer, self._reader.sent(x), samples, seed)
                found = self._prediction(answer, scores, samples, generator)
            yield x, *found

    def _predict_examples(
        self,
        examples: Iterable[tuple[Inputs, Tensor]],
        link: str = "probit",
        samples: int | None = None,
        also: Callable[[Inputs, Tensor | slice], None] = lambda x, rows: None,
        *,
        for_drift: bool = False,
    ) -> tuple[Prediction, Tensor | None, Tensor]:
        """The prediction, any targets, and each row's input, from one reading of the examples.

        Of outputs at many positions it is a sample. `also` gets each batch, and the rows drawn.
        """
        parts, targets, owners = [], [], []
        inputs, generator = 0, torch.Generator().manual_seed(0)
        latest, ignored = list[Tensor](), self._reader.schema.ignore_index

        def batch(example: tuple[Inputs, Tensor]) -> Inputs:
            latest.append(example[1])
            return example[0]

        with evaluating("Predicting"):
            for x, part, grid in self._predict_batches(map(batch, examples), link, samples, 0):
                real, y = self._valid(x, grid) if grid else None, batches.given(latest.pop())
                rows, own, y = positions.counted(
                    len(x), real, y, ignored, generator, for_drift=for_drift
                )
                also(x, rows)
                parts.append(part._mapped(itemgetter(rows), _spreads=(), _information=None))
                targets += [] if y is None else [y]
                owners.append(own + inputs)
                inputs += len(x)
        return joined(parts), torch.cat(targets) if targets else None, torch.cat(owners)

    def _valid(self, x: Inputs, grid: Grid) -> Tensor:
        """Which positions are not padding. Only RGPR has measured how that is marked."""
        return positions.valid([], x, grid)

    def _shaped(self, found: Prediction, x: Inputs, grid: Grid | None) -> Prediction:
        if (shape := self._reader.schema.output_shape) is None:
            return found
        noise, arranged = found._noise_std, partial(positions.arranged, shape=shape, grid=grid)
        noise = None if noise is None else arranged(noise[None])[0]
        spreads = tuple(map(arranged, found._spreads)) if grid else found._spreads
        valid = grid and self._valid(x, grid)
        return found._mapped(arranged, _noise_std=noise, _valid=valid, _spreads=spreads)

    def _prediction(
        self,
        compute: Callable[[], Answer],
        scores: Conformal | str = UNCALIBRATED,
        samples: int | None = None,
        generator: torch.Generator | None = None,
    ) -> tuple[Prediction, Grid | None]:
        """For one batch. If its answer overflows, that is computed again in float64."""
        answer, finite = widening(compute, lambda a: a.outputs.mean + a.variance)
        for network in () if finite else self._reader.networks:
            require_finite_weights(network)
        noise = None if self.noise_std is None else self.noise_std.clone()
        found = answer.columns(
            self._family, noise, None if finite else torch.inf, samples, generator
        )
        return answer.prediction(found, self._reader.schema, noise, scores), answer.outputs._grid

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

    def _drawing(self, link: str, samples: int | None) -> list[Any]:
        """These two arguments of `predict`, as far as they change the scores."""
        link = link if self._family.HAS_LOGITS else "probit"
        drawn = samples is not None and (link == "mc" or not self.single_pass)
        return [link, count("samples", samples) if drawn else None]

    def _decisions(self, drawing: list[Any] | None = None) -> Conformal | str:
        """The calibration, if it holds for predictions made in that way, or how to get one."""
        if self._calibration is None:
            return UNCALIBRATED
        if self._calibrated_at != self._settings():
            return f"the model has changed since it was calibrated, so {UNCALIBRATED}"
        if drawing and self._calibrated_for and drawing != self._calibrated_for:
            link, samples = self._calibrated_for
            return f"the model was calibrated with {link=} and {samples=}, so predict with those"
        return self._calibration

    # Changing and storing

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
        state["_calibration"] = None if isinstance(self._decisions(), str) else self._calibration
        return file.Entry(name=name, arguments=arguments, state=state, base=None)

    def _restore(self, state: dict[str, Any]) -> None:
        """Take back the state of an `_entry`."""
        vars(self).update({name: state[name] for name in self._STATE})
        self._calibration = self._calibration and Conformal(self._calibration)


def _being_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    functional: bool = torch._C._are_functorch_transforms_active()
    return functional or torch.autograd.forward_ad._current_level >= 0
