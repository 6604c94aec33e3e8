"""What every model shares: batched prediction, the module, all-or-nothing fitting, saving."""

from __future__ import annotations

import copy
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from rgpr._core import progress
from rgpr._core.arguments import choice, count, warn
from rgpr._core.constants import being_transformed
from rgpr._core.precision import widening
from rgpr._data import batches, nested
from rgpr._data.nested import Inputs
from rgpr._network.fingerprint import Fingerprint
from rgpr._network.modes import Evaluating
from rgpr._network.module import Shipped
from rgpr._network.running import require_finite_weights
from rgpr._storage import file
from rgpr.posteriors.intake import Intake
from rgpr.prediction import Outputs, Prediction, monte_carlo, probit

_ONE_AT_A_TIME = threading.RLock()  # for models that may not be safe in threads
_NO_GRADIENT = "predict() has no gradient. For one, call model.module()"


class Answer(NamedTuple):
    """A model's distribution over the outputs of one batch."""

    outputs: Outputs  # the base method's
    variance: Tensor  # (n, outputs), with the residual
    residual: Tensor | None = None  # (n, 1)


class Model(ABC):
    """The interface of base methods and of RGPR."""

    likelihood: str
    thread_safe: bool = False
    # The attributes that `save` stores. Their names are part of the file format.
    _ARGUMENTS: ClassVar[tuple[str, ...]] = ()  # passed to the constructor when loading
    _STATE: ClassVar[tuple[str, ...]] = ("_tuned",)  # set afterwards
    _tuned = False
    _fingerprints: tuple[Fingerprint, ...] = ()  # of `_relied_on`, when the model was fitted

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
        """
        sampling = choice("link", link, ("probit", "mc")) == "mc"
        samples = None if samples is None else count("samples", samples)
        seed = count("seed", seed, minimum=0)
        generator = torch.Generator().manual_seed(seed) if sampling else None
        self.require_ready("predict()")
        if being_transformed():
            raise RuntimeError(f"{_NO_GRADIENT}, which torch.func can transform.")
        if stale := self.staleness(thorough=False):
            warn(f"{stale}, so its predictions are wrong: fit it again.")
        intake, recording, parts = self.intake, torch.is_grad_enabled(), []
        with (
            nullcontext() if self.thread_safe else _ONE_AT_A_TIME,
            Evaluating(*intake.networks),
            progress.Task("Predicting"),
        ):
            for batch in batches.inputs(x, batch_size, intake.schema, predicting=True):
                if recording and any(t.requires_grad for t in nested.named(batch).values()):
                    warn(f"The inputs require a gradient, but {_NO_GRADIENT}; else detach them.")
                rows = intake.accept(batch if len(batch) else intake.stand_in(batch))
                columns = self._predict_batch(rows, samples, seed, generator)
                parts.append(columns if len(batch) else [column[:0] for column in columns])
            joined = parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))
            mean, variance, residual, *probs = joined
            noise = None if self.noise_std is None else self.noise_std.clone()
        return Prediction(mean, variance, residual, probs[0] if probs else None, noise)

    def module(self) -> nn.Module:
        """The model as a `torch.nn.Module`, to differentiate, export, or call from many threads.

        It takes the network's own arguments, and returns a dict of tensors on its device: `mean`,
        `variance` and, for a classifier, `probs`. It has its own frozen copy of the network. Base
        methods that need several passes have no module.
        """
        self._require_current("module()")
        with Evaluating(*self.intake.networks):
            slim, network, device = self.for_shipping()
            return Shipped(slim._module_outputs, network, device)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted model, without the network, to a safetensors file for `rgpr.load`."""
        self._require_current("save()")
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
        return file.Entry(name=name, arguments=arguments, state=state, base=None)

    def restore(self, state: dict[str, Any]) -> None:
        """Take back the state of an `entry`."""
        vars(self).update({name: state[name] for name in self._STATE})

    @abstractmethod
    def _answer(self, x: Inputs, samples: int | None, seed: int) -> Answer: ...

    @abstractmethod
    def _relied_on(self) -> list[nn.Module]:
        """The networks for whose present weights the fitted state holds."""

    def _predict_batch(
        self, x: Inputs, samples: int | None, seed: int, generator: torch.Generator | None
    ) -> list[Tensor]:
        """The mean, the variance, the residual and any probabilities, for `predict`."""
        (outputs, variance, added), finite = widening(
            lambda: self._answer(x, samples, seed), lambda a: a.outputs.mean + a.variance
        )
        mean = outputs.mean
        residual = mean.new_zeros(len(mean)) if added is None else added.view(-1)
        probs = []
        if self.likelihood == "classification" and generator is None:
            probs = [probit(outputs, added)]
        elif self.likelihood == "classification" and generator is not None:
            probs = [monte_carlo(outputs, residual, samples, generator)]
        if finite:
            return [column.contiguous() for column in (mean, variance, residual, *probs)]
        for network in self.intake.networks:
            require_finite_weights(network)
        lost = ~(mean.isfinite() & variance.isfinite()).all(dim=1, keepdim=True)
        return [  # rows that overflowed get their limit
            mean.nan_to_num(0, 0, 0),
            variance.masked_fill(lost, torch.inf),
            residual.nan_to_num(torch.inf, torch.inf),
            *(p.masked_fill(lost, 1 / p.shape[1]) for p in probs),
        ]

    def _module_outputs(self, x: Inputs) -> dict[str, Tensor]:
        """The same arithmetic for the module, which reaches the limit without a branch."""
        plain = isinstance(x, Tensor) and x.is_floating_point()
        outputs, variance, residual = self._answer(x if plain else self.intake.cast(x), None, 0)
        largest = torch.finfo(variance.dtype).max
        found = {
            "mean": outputs.mean.nan_to_num(0, 0, 0),
            "variance": variance.nan_to_num(largest, largest),
        }
        if self.likelihood == "classification":
            probs = probit(outputs, residual)
            found["probs"] = probs.nan_to_num(1 / probs.shape[1])
        return found

    @contextmanager
    def _updating(self, label: str) -> Iterator[Self]:
        """Yield a draft, whose attributes become this model's only if the block succeeds."""
        draft = copy.copy(self)
        with Evaluating(*self.intake.networks), progress.Task(f"{label} {type(self).__name__}"):
            yield draft
        vars(self).update(vars(draft))

    def _note_weights(self) -> None:
        self._fingerprints = tuple(map(Fingerprint.of, self._relied_on()))

    def _require_current(self, action: str) -> None:
        self.require_ready(action)
        if stale := self.staleness(thorough=True):
            raise RuntimeError(f"{stale}. Before {action}, fit it again or restore those weights.")
