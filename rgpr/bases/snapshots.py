"""SWAG's posterior: a Gaussian that is fitted to snapshots of the weights."""

import math
from dataclasses import field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from rgpr.bases.training import BatchNorm, trainable_copy
from rgpr.formula import Posterior
from rgpr.intake.network.copies import duplicate, sharing, tensors_by_name
from rgpr.intake.passes import Batch
from rgpr.outputs import Samples
from rgpr.precision import single
from rgpr.records import Record

Named = dict[str, Tensor]


class Buffers(Record):
    """What the snapshots have beside their weights."""

    statistics: Named = field(default_factory=dict)  # BatchNorm's, averaged over the snapshots.
    constant: list[str] = field(default_factory=list)  # No snapshot has changed these statistics.
    others: Named = field(default_factory=dict)  # From the last snapshot.
    refitted: list[Named] = field(default_factory=list)  # The mean's statistics, and each sample's.

    def added(self, network: nn.Module, count: int) -> "Buffers":
        """With those of snapshot number `count`."""
        new = running_statistics(network)
        earlier = self.statistics or new
        candidates = self.constant if self.statistics else list(new)
        others = {n: b.to("cpu", copy=True) for n, b in network.named_buffers() if n not in new}
        return Buffers(
            statistics={name: earlier[name].lerp(new[name], 1 / count) for name in new},
            constant=[name for name in candidates if new[name].equal(earlier[name])],
            others=others,
        )


class Snapshots(Posterior):
    """The covariance is scale·(diag(squares / count) + DDᵀ/(K − 1)), with K `deviations` in D."""

    rank: int
    scale: float
    samples: int
    seed: int
    count: int = 0
    mean: Tensor = field(default_factory=lambda: torch.zeros(()))
    squares: Tensor = field(default_factory=lambda: torch.zeros(()))
    deviations: list[Tensor] = field(default_factory=list)
    buffers: Buffers = field(default_factory=Buffers)
    collected: bool = False  # The snapshots come from the user's own loop.
    merged: bool = True  # They were taken after the network's own eval().

    def added(self, network: nn.Module) -> Self:
        """With one more snapshot, by Welford's update."""
        network = duplicate(network).eval()  # Some adapters merge into their weights then.
        weights = torch.cat([single(p).detach().flatten().cpu() for p in network.parameters()])
        if not weights.isfinite().all():
            raise ValueError("The snapshot holds NaN or inf: lower the learning rate.")
        count = self.count + 1
        mean = self.mean + (weights - self.mean) / count
        deviations = [*self.deviations, weights - mean]
        return replace(
            self,
            count=count,
            mean=mean,
            squares=self.squares + (weights - self.mean) * (weights - mean),
            deviations=deviations[max(0, len(deviations) - self.rank) :],
            buffers=self.buffers.added(network, count),
        )

    def networks(self, given: list[nn.Module]) -> list[nn.Module]:
        """The network with the mean weights, and then one for each sample."""
        if self.count < 2:
            return given
        network = trainable_copy(given[0]).requires_grad_(False)
        if self.merged:
            network.eval()
        for module in network.modules():
            module.training = False
        first, *later = self.buffers.refitted or [self.buffers.statistics] * (self.samples + 1)
        own = tensors_by_name(network)
        for name, value in _shaped(network, self.mean, first | self.buffers.others).items():
            own[name].data = value
        # NumPy guarantees this stream, so a saved model needs only the seed.
        random = np.random.RandomState(self.seed)
        drawn = (_shaped(network, self._draw(random), statistics) for statistics in later)
        return [network, *(sharing(network, weights) for weights in drawn)]

    def placed(self, place: object) -> Any:
        """The networks have all that a prediction needs."""
        return Snapshots(self.rank, self.scale, self.samples, self.seed)

    def outputs(self, batch: Batch) -> Samples:
        members = batch.networks[1:][: batch.samples]
        return Samples(torch.stack([batch.outputs(member) for member in members]))

    def _draw(self, random: np.random.RandomState) -> Tensor:
        normal = torch.from_numpy(random.standard_normal(len(self.mean))).to(self.mean)
        noise = (self.squares.clamp(min=0) / self.count).sqrt() * normal
        rank = len(self.deviations)
        if rank > 1:  # One draw serves all layers, which keeps their correlations.
            for deviation, z in zip(self.deviations, random.standard_normal(rank), strict=True):
                noise.add_(deviation, alpha=z / math.sqrt(rank - 1))
        return self.mean + math.sqrt(self.scale) * noise


def running_statistics(network: nn.Module) -> Named:
    """A copy of those of every BatchNorm."""
    return {
        name: single(value).to("cpu", copy=True)
        for prefix, module in network.named_modules()
        if isinstance(module, BatchNorm)
        for name, value in module.named_buffers(prefix, recurse=False)
        if value.is_floating_point()
    }


def _shaped(network: nn.Module, weights: Tensor, buffers: Named) -> Named:
    """A vector of weights and some buffers, as new tensors like the network's own."""
    parameters, own = dict(network.named_parameters()), tensors_by_name(network)
    pieces = weights.split([parameter.numel() for parameter in parameters.values()])
    named = {name: piece.view_as(own[name]) for name, piece in zip(parameters, pieces, strict=True)}
    return {n: value.to(own[n], copy=True) for n, value in (named | buffers).items() if n in own}
