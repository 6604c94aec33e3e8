"""The one prediction path: checks and batches around a model's `Answer`."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from rgpr._core.arguments import choice, count, warn
from rgpr._core.context import evaluating
from rgpr._core.precision import widening
from rgpr._passes import positions
from rgpr._passes.data import batches, nested
from rgpr._passes.data.nested import Inputs
from rgpr._passes.network.running import require_finite_weights
from rgpr._passes.positions import Grid
from rgpr._passes.reader import NetworkReader
from rgpr.answer import Answer
from rgpr.decisions.conformal import Conformal
from rgpr.likelihoods import LIKELIHOODS, Likelihood
from rgpr.prediction import UNCALIBRATED, Prediction, joined

_NO_GRADIENT = "predict() has no gradient. For one, call model.module()"
_ONE_AT_A_TIME = threading.RLock()  # for models that may not be safe in threads


class Predictor(ABC):
    """The part of a `Model` that predicts. A subclass only has to give an `Answer` for a batch."""

    likelihood: str | None
    single_pass: bool = False
    thread_safe: bool = False
    _calibration: Conformal | None = None
    _calibrated_at: object = None  # the `_settings` for which it holds
    _calibrated_for: list[Any] | None = None  # the link and the samples, if they are known
    _revision = 0  # changes with every fit and every tuning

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

        indexes = []

        def read() -> Iterator[Inputs]:
            nonlocal empty
            for batch, index in batches.to_predict(x, batch_size, reader.schema):
                indexes.append(index)
                if recording and any(t.requires_grad for t in nested.named(batch).values()):
                    warn(f"The inputs require a gradient, but {_NO_GRADIENT}; else detach them.")
                empty = not len(batch)
                yield reader.stand_in(batch) if empty else batch

        with evaluating("Predicting"):
            parts = self._predict_batches(reader.accepted(read()), link, samples, seed)
            found = joined([self._shaped(part, batch, grid) for batch, part, grid in parts])
        found = found[:0] if empty else found
        if any(index is None for index in indexes):
            return found
        return replace(found, _index=indexes[0].append(indexes[1:]))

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

    @property
    def _family(self) -> Likelihood:
        return LIKELIHOODS[self.likelihood]

    def _settings(self) -> object:
        """A value that changes whenever the predictions do."""
        return self._revision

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


def _being_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    functional: bool = torch._C._are_functorch_transforms_active()
    return functional or torch.autograd.forward_ad._current_level >= 0
