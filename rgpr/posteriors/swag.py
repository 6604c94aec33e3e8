"""SWA-Gaussian (Maddox et al., 2019)."""

from __future__ import annotations

import math
from itertools import count as counting
from itertools import islice
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from rgpr._core import progress
from rgpr._core.arguments import count, positive
from rgpr._core.context import evaluating
from rgpr._core.moments import Moments
from rgpr._core.precision import single
from rgpr._passes.data import batches
from rgpr._passes.data.nested import Inputs
from rgpr._passes.network import training
from rgpr._passes.network.copies import duplicate
from rgpr._passes.network.frozen import require_module, start_training, trainable_copy
from rgpr._passes.network.running import forward
from rgpr._passes.network.tracing import Trace
from rgpr.likelihoods.outputs import Samples
from rgpr.posteriors.base import BaseMethod
from rgpr.posteriors.table_units import TableUnits


class SWAG(BaseMethod):
    """A Gaussian fitted to snapshots of the weights along a path of SGD.

    Its covariance is scale·(diag(variance) + DDᵀ/(K − 1)), where D holds the last K ≤ `rank`
    deviations of a snapshot from the running mean. Either `fit` trains a copy of the network, or
    you call `collect` from your own loop.

    Args:
        network: A trained network.
        likelihood: "classification", "regression" or "multilabel".
        rank: The most deviations kept.
        scale: Multiplies the covariance.
        samples: How many weight samples are fixed; `predict` can use fewer.
        seed: For the training and the samples.

    Examples:
        >>> base = rgpr.SWAG(network).fit(train, epochs=3)
        >>> rgpr.metrics.accuracy(base.predict(x).probs, y) > 0.9
        True
    """

    _built: tuple[nn.Module, list[dict[str, Tensor]]] | None  # see `_materialised`
    thread_safe = True
    _ARGUMENTS = ("likelihood", "rank", "scale", "samples", "seed")
    _STATE = (
        *BaseMethod._STATE,
        "snapshots",
        "_collected",
        "_mean",
        "_squares",
        "_deviations",
        "_buffers",
        "_statistics",
        "_others",
        "_still",
        "_merged",
    )

    def __init__(
        self,
        network: nn.Module,
        likelihood: str = "classification",
        rank: int = 20,
        scale: float = 0.5,
        *,
        samples: int = 20,
        seed: int = 0,
    ) -> None:
        super().__init__(network, likelihood)
        self.rank, self.scale = count("rank", rank, minimum=0), positive("scale", scale)
        self.samples, self.seed = count("samples", samples), count("seed", seed, minimum=0)
        self._forget()

    def collect(self, network: nn.Module) -> Self:
        """Add a snapshot of `network`'s weights. After two, the model can predict.

        Until `fit(train)` refits them, BatchNorm statistics are the snapshots' average. Those that
        are the same in all snapshots are frozen, and stay so. Other buffers are the last one's.

        Args:
            network: The network that you are training.

        Examples:
            >>> base = rgpr.SWAG(network)
            >>> for step in range(5):  # your own training loop
            ...     optimizer.zero_grad()
            ...     nn.functional.cross_entropy(network(train[0]), train[1]).backward()
            ...     optimizer.step()
            ...     _ = base.collect(network)
            >>> base = base.fit(train)
            >>> rgpr.metrics.accuracy(base.predict(x).probs, y) > 0.9
            True
        """
        shapes = [
            [p.shape for p in n.parameters()] for n in (require_module(network), self.network)
        ]
        if shapes[0] != shapes[1]:
            raise ValueError("collect() needs a network of the architecture that SWAG was given.")
        with evaluating():
            self._add(require_module(network))
        self._collected = self._following = True  # it has all weights itself, so yours may train on
        return self

    def fit(
        self,
        data: batches.Data,
        epochs: int | None = None,
        lr: float | None = None,
        *,
        snapshots_per_epoch: int = 1,
        weight_decay: float = 5e-4,
        batch_size: int = batches.BATCH_SIZE,
        statistics_batches: int | None = None,
    ) -> Self:
        """Take snapshots, fix the samples, and refit each sample's BatchNorm statistics.

        Args:
            data: Training data. Tensors and Datasets are shuffled; a loader should shuffle itself.
            epochs: Of SGD with momentum 0.9 on a copy of the network. By default 20, or none if
                you have collected snapshots. Training starts a new set of snapshots.
            lr: The constant rate. Steps are as if targets and table columns were standardised.
                None takes 0.01, or if that leaves the model much worse than its network, 0.001
                and then 0.0001.
            snapshots_per_epoch: Taken at even intervals.
            weight_decay: Of SGD.
            batch_size: For training and for the statistics.
            statistics_batches: Refit the statistics on only so many batches.

        Examples:
            >>> base = rgpr.SWAG(network).fit(train, epochs=2, lr=0.005, snapshots_per_epoch=2)
            >>> rgpr.metrics.accuracy(base.predict(x).probs, y) > 0.9
            True
        """
        epochs = count("epochs", (0 if self._collected else 20) if epochs is None else epochs, 0)
        decay = positive("weight_decay", weight_decay, or_zero=True)
        count("snapshots_per_epoch", snapshots_per_epoch)
        if statistics_batches is not None:
            count("statistics_batches", statistics_batches)
        data = batches.repeatable(data)

        def train(draft: Self, rate: float) -> None:
            sgd = {"lr": rate, "momentum": 0.9, "weight_decay": decay}
            targets = Moments()
            for x, y in draft.examples(data):  # bad data are refused before any training
                draft._columns.note(x)
                targets.add(y.reshape(len(y), -1))
            if epochs:
                draft._train(data, targets.spread, epochs, snapshots_per_epoch, batch_size, sgd)
            draft._require_learnt("it can fit")
            draft._refit_statistics(data, batch_size, statistics_batches)
            if self._family.HAS_NOISE:
                draft.learn(data)

        self._fit_by_training(train, lr, [0.01, 0.001, 0.0001] if epochs else [0.01])
        return self

    def outputs(self, x: Inputs, samples: int | None, seed: int) -> Samples:
        """One output per fixed weight sample."""
        network, members = self._materialised()
        return Samples(torch.stack([forward(network, x, each) for each in members[:samples]]))

    @property
    def mean_network(self) -> nn.Module:
        """A copy of the network with the mean weights."""
        return self._materialised()[0]

    def to(self, device: str | torch.device) -> Self:
        """Compute on `device` from now on. The model moves a copy of the network, not yours."""
        self._built = None
        return super().to(device)

    def _settings(self) -> object:
        """They change with every snapshot too."""
        return super()._settings(), self.snapshots

    def _forget(self) -> None:
        self.snapshots, self._collected = 0, False
        self._mean = self._squares = torch.zeros(())
        self._deviations: list[Tensor] = []
        self._buffers: dict[str, Tensor] = {}  # BatchNorm statistics, averaged over snapshots
        self._statistics: list[dict[str, Tensor]] = []  # refitted: the mean's, then each sample's
        self._still: list[str] = []  # those of them that no snapshot has changed
        self._others: dict[str, Tensor] = {}  # the other buffers, from the last snapshot
        self._merged = True  # whether the snapshots were taken after the network's own eval()
        self._built = None

    def _inspect(self, traced: Trace) -> None:
        super()._inspect(traced)
        self._head = traced.features.module if traced.features and traced.ends_linearly else None
        self._columns = TableUnits(traced.tables())

    def _add(self, network: nn.Module) -> None:
        network = duplicate(network).eval()  # in which some adapters merge into their weights
        weights = torch.cat([single(p).flatten().cpu() for p in network.parameters()])
        if not weights.isfinite().all():
            raise ValueError("The snapshot holds NaN or inf: lower the learning rate.")
        self.snapshots += 1
        step = weights - self._mean  # Welford's update
        self._mean = self._mean + step / self.snapshots
        self._squares = self._squares + step * (weights - self._mean)
        self._deviations = (
            [*self._deviations, weights - self._mean][-self.rank :] if self.rank else []
        )
        statistics = _running_statistics(network)
        earlier = self._buffers or statistics
        still = self._still if self._buffers else statistics
        self._still = [name for name in still if statistics[name].equal(earlier[name])]
        self._buffers = {n: earlier[n].lerp(v, 1 / self.snapshots) for n, v in statistics.items()}
        self._others = {
            name: value.to("cpu", copy=True)
            for name, value in network.named_buffers()
            if name not in statistics
        }
        self._statistics, self._built = [], None

    def _train(
        self,
        data: batches.Data,
        units: Tensor,
        epochs: int,
        per_epoch: int,
        batch_size: int,
        sgd: dict[str, Any],
    ) -> None:
        self._forget()
        network = trainable_copy(self.network)
        start_training(network, self.network)
        if self._family.HAS_NOISE and self._head is not None:
            # The last layer's weights are in the targets' units, so its steps must be too.
            for part in network.get_submodule(self._head).parameters(recurse=False):
                if part.requires_grad:
                    square = units.square().to(part).view(-1, *[1] * (part.ndim - 1))
                    part.register_hook(square.mul)
        for weight, columns in self._columns.weights(network):
            weight.register_hook(columns.pow(-2).mul)
        fewest = training.fewest_rows(network)
        steps = sum(len(x) >= fewest for x, _ in self._reader.examples(data, batch_size))
        due = {math.ceil(steps * (i + 1) / per_epoch) % max(steps, 1) for i in range(per_epoch)}
        done = counting(1)

        def loss(x: Inputs, y: Tensor) -> Tensor:
            return self._family.training_loss(forward(network, x), y, units)

        def snapshot() -> None:
            if next(done) % steps in due:
                with torch.no_grad():
                    self._add(network)

        optimizer = torch.optim.SGD(network.parameters(), **sgd)
        options: dict[str, Any] = {"epochs": epochs, "seed": self.seed, "batch_size": batch_size}
        options |= {"label": "SWAG", "read": self._reader.examples, "after_step": snapshot}
        options["fewest"] = fewest
        training.train(loss, optimizer, data, **options)

    def _refit_statistics(self, data: batches.Data, batch_size: int, limit: int | None) -> None:
        self._statistics, self._built = [], None
        moving = {name.rpartition(".")[0] for name in self._buffers if name not in self._still}
        if not moving:
            return
        network, members = self._materialised()
        norms: list[Any] = [network.get_submodule(name) for name in moving]
        refitted = []
        for weights in progress.counted([{}, *members], len(members) + 1, "sample"):
            for norm in norms:
                norm.reset_running_stats()
                norm.train()
            parameters = {
                name: value for name, value in weights.items() if name not in self._buffers
            }
            rows = 0
            with training.seeded(self.seed) as generator:
                examples = self._reader.examples(data, batch_size, shuffle=generator)
                for x, _ in islice(examples, limit):
                    if len(x) > 1:
                        rows += len(x)
                        for norm in norms:
                            norm.momentum = len(x) / rows  # a mean over rows, not over batches
                        forward(network, x, parameters)
            refitted.append(_running_statistics(network))
        self._statistics, self._built = refitted, None

    def _materialised(self) -> tuple[nn.Module, list[dict[str, Tensor]]]:
        """The mean network and the weight samples, rebuilt from the moments when first needed."""
        built = self._built
        if built is None:
            network = trainable_copy(self.network).requires_grad_(False)
            for module in (network.eval() if self._merged else network).modules():
                module.training = False
            statistics = self._statistics or [self._buffers] * (self.samples + 1)
            # NumPy guarantees this stream, so a saved model needs only the seed.
            random = np.random.RandomState(self.seed)
            vectors = (self._draw(random) if i else self._mean for i in range(self.samples + 1))
            mean, *members = map(_named, [network] * len(statistics), vectors, statistics)
            own = dict(network.named_parameters()) | dict(network.named_buffers())
            for name, value in (mean | self._others).items():
                if name in own:
                    own[name].data = value.to(own[name], copy=True)
            built = self._built = network, members
        return built

    def _draw(self, random: np.random.RandomState) -> Tensor:
        normal = torch.from_numpy(random.standard_normal(len(self._mean))).to(self._mean)
        noise = (self._squares.clamp(min=0) / self.snapshots).sqrt() * normal
        rank = len(self._deviations)
        if rank > 1:  # one draw for all layers, which keeps their correlations
            for deviation, z in zip(self._deviations, random.standard_normal(rank), strict=True):
                noise.add_(deviation, alpha=z / math.sqrt(rank - 1))
        return self._mean + math.sqrt(self.scale) * noise

    def _require_learnt(self, action: str) -> None:
        """Two snapshots are enough."""
        if self.snapshots < 2:
            raise RuntimeError(
                f"SWAG needs two snapshots before {action}, and has {self.snapshots}: call "
                "fit(train) with at least two epochs, or collect(network) from your own loop."
            )


def _running_statistics(network: nn.Module) -> dict[str, Tensor]:
    return {
        name: single(value).to("cpu", copy=True)
        for prefix, module in network.named_modules()
        if isinstance(module, _BatchNorm)
        for name, value in module.named_buffers(prefix, recurse=False)
        if value.is_floating_point()
    }


def _named(network: nn.Module, vector: Tensor, statistics: dict[str, Tensor]) -> dict[str, Tensor]:
    """A weight vector and BatchNorm statistics, as named tensors shaped like the network's."""
    own = dict(network.named_parameters())
    pieces = vector.split([parameter.numel() for parameter in own.values()])
    weights = {
        name: v.view_as(own[name]).to(own[name]) for name, v in zip(own, pieces, strict=True)
    }
    return weights | {
        name: value.to(network.get_buffer(name)) for name, value in statistics.items()
    }
