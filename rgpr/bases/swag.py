"""SWA-Gaussian (Maddox et al., 2019)."""

import math
from dataclasses import replace
from itertools import islice
from typing import Any, Self

import torch
from torch import Tensor, nn

from rgpr.bases.snapshots import Snapshots, running_statistics
from rgpr.bases.table_units import TableUnits
from rgpr.bases.training import Loop, Trained, start_training, trainable_copy
from rgpr.checks import count, positive
from rgpr.intake.data.batches import BATCH_SIZE, Data, repeatable
from rgpr.intake.data.inputs import Inputs
from rgpr.intake.network.frozen import require_module
from rgpr.intake.network.running import forward
from rgpr.likelihoods import Numbers
from rgpr.predictor import Predictor
from rgpr.progress import counted
from rgpr.sums.moments import Moments
from rgpr.torch_settings import seeded, shielded


class SWAG(Trained):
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
        self.rank, self.scale = count("rank", rank, minimum=0), positive("scale", scale)
        self.samples, self.seed = count("samples", samples), count("seed", seed, minimum=0)
        super().__init__(network, likelihood)

    @property
    def snapshots(self) -> int:
        """How many have been taken."""
        return int(self._posterior.count)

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
        network = require_module(network)
        if [p.shape for p in network.parameters()] != [p.shape for p in self.network.parameters()]:
            raise ValueError("collect() needs a network of the architecture that SWAG was given.")
        with shielded():
            posterior = replace(self._posterior.added(network), collected=True)
        # The samples are drawn only when they are needed, since more snapshots may follow.
        self.predictor = self._following(self.predictor).changed(posterior=posterior, networks=[])
        return self

    def fit(
        self,
        data: Data,
        epochs: int | None = None,
        lr: float | None = None,
        *,
        snapshots_per_epoch: int = 1,
        weight_decay: float = 5e-4,
        batch_size: int = BATCH_SIZE,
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
        earlier = self._posterior
        if epochs is None:
            epochs = 0 if earlier.collected else 20
        epochs = count("epochs", epochs, minimum=0)
        decay = positive("weight_decay", weight_decay, or_zero=True)
        per_epoch = count("snapshots_per_epoch", snapshots_per_epoch)
        if statistics_batches is not None:
            count("statistics_batches", statistics_batches)
        data = repeatable(data)

        def train(draft: SWAG, rate: float) -> None:
            network = draft._trainable(data)  # Bad data are refused before any training.
            snapshots = earlier
            if epochs:
                sgd = torch.optim.SGD(network.parameters(), rate, 0.9, weight_decay=decay)
                loop = Loop("SWAG", draft.predictor.reader, data, batch_size, [network])
                snapshots = draft._snapshots(loop, sgd, epochs, per_epoch)
            _require_two(snapshots, "it can fit")
            draft._use(snapshots, data, batch_size, statistics_batches)

        return self._fit_at(lr, [0.01, 0.001, 0.0001] if epochs else [0.01], train)

    def ready(self, action: str) -> Predictor:
        _require_two(self._posterior, action)
        if not self.predictor.networks or not self.predictor.fitted:
            with shielded():
                networks = self._posterior.networks(self.predictor.reader.networks)
            self.predictor = replace(self.predictor, networks=networks, fitted=True)
        return super().ready(action)

    def _untrained(self) -> Snapshots:
        return Snapshots(self.rank, self.scale, self.samples, self.seed)

    def _trainable(self, data: Data) -> nn.Module:
        """A copy whose gradients are as if the targets and a table's columns were standardised."""
        reader = self.predictor.reader
        columns, targets = TableUnits(reader), Moments()
        for _, y in columns.measuring(self.examples(data)):
            targets.add(y.reshape(len(y), -1).double())
        self._units = targets.spread
        network = trainable_copy(self.network)
        start_training(network, self.network)
        if self.likelihood == Numbers.NAME and reader.traced.head is not None:
            for part in network.get_submodule(reader.traced.head.module).parameters(recurse=False):
                squares = self._units.square().to(part).view(-1, *[1] * (part.ndim - 1))
                if part.requires_grad:
                    part.register_hook(squares.mul)
        for weight, units in columns.weights(network):
            weight.register_hook(units.pow(-2).mul)
        return network

    def _snapshots(
        self, loop: Loop, sgd: torch.optim.SGD, epochs: int, per_epoch: int
    ) -> Snapshots:
        (network,), steps = loop.networks, loop.steps_per_epoch()
        due = {math.ceil(steps * (i + 1) / per_epoch) % steps for i in range(per_epoch)}
        snapshots, done = self._untrained(), 0

        def loss(x: Inputs, y: Tensor) -> Tensor:
            return loop.reader.likelihood.training_loss(forward(network, x), y, self._units)

        def after_step() -> None:
            nonlocal snapshots, done
            done += 1
            if done % steps in due:
                snapshots = snapshots.added(network)

        list(loop.epochs(loss, sgd, epochs, self.seed, after_step))
        return snapshots

    def _use(self, snapshots: Snapshots, data: Data, batch_size: int, limit: int | None) -> None:
        """Draw the samples, and refit their BatchNorm statistics and a regression's noise."""
        buffers = replace(snapshots.buffers, refitted=[])
        networks = replace(snapshots, buffers=buffers).networks([self.network])
        moving = {name.rpartition(".")[0] for name in buffers.statistics.keys() - buffers.constant}
        for network in counted(networks if moving else [], len(networks), "Fitting", "sample"):
            norms: list[Any] = [network.get_submodule(name) for name in moving]
            for norm in norms:
                norm.train().reset_running_stats()
            rows = 0
            with seeded(self.seed) as generator:
                examples = self.predictor.reader.examples(data, "", batch_size, generator)
                for x in (x for x, _ in islice(examples, limit) if len(x) > 1):
                    rows += len(x)
                    for norm in norms:
                        norm.momentum = len(x) / rows  # This gives a mean over rows, not batches.
                    forward(network, x)
            for norm in norms:
                norm.eval()
            buffers.refitted.append(running_statistics(network))
        self._change(posterior=replace(snapshots, buffers=buffers), networks=networks)
        if self.likelihood == Numbers.NAME:
            self.learn(data)


def _require_two(snapshots: Snapshots, action: str) -> None:
    if snapshots.count < 2:
        raise RuntimeError(
            f"SWAG needs two snapshots before {action}, and has {snapshots.count}: call "
            "fit(train) with at least two epochs, or collect(network) from your own loop."
        )
