"""A Kronecker-factored Gaussian over all layers, and its two ways to predict."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor, nn

from rgpr.bases.laplace.factors import Factors
from rgpr.bases.laplace.layers import Gradients, differentiate
from rgpr.bases.laplace.prior import OverWeights
from rgpr.intake.data.inputs import split
from rgpr.intake.network.copies import sharing, tensors_by_name
from rgpr.intake.passes import Batch
from rgpr.outputs import Gaussian, Outputs, Samples

_GRADIENTS_AT_ONCE = 2**24  # numbers


class AllLayers(OverWeights):
    """One block for each layer."""

    factors: dict[str, Factors]
    activations: int  # The size of the layers' results, for each row.

    def for_noise(self, noise: Tensor) -> Self:
        """The hidden layers' factors mix the outputs, so all get the geometric mean."""
        if self.noise is None:
            return self
        scale = (self.noise / noise).square().log().mean().exp()
        factors = {
            name: replace(each, output_values=scale * each.output_values)
            for name, each in self.factors.items()
        }
        return replace(self, factors=factors, noise=noise)


class Linearized(AllLayers):
    """Eq. 1, which takes one backward pass for each output."""

    single_pass = linear = True

    def networks(self, given: list[nn.Module]) -> list[nn.Module]:
        """Autograd refuses to keep a tensor that was made under inference mode."""
        tensors = tensors_by_name(given[0]).items()
        copies = {name: tensor.clone() for name, tensor in tensors if tensor.is_inference()}
        return [sharing(given[0], copies)] if copies else given

    def outputs(self, batch: Batch) -> Outputs:
        means, covariances = [], []
        for mean, layers in self.jacobians(batch, centred=False):
            shares = (self.factors[name].covariance(a, g, self.prior) for name, a, g in layers)
            means.append(mean)
            covariances.append(sum(shares, torch.zeros(())))
        return Gaussian(torch.cat(means), torch.cat(covariances))

    def jacobians(
        self, batch: Batch, *, centred: bool
    ) -> Iterator[tuple[Tensor, Iterator[Gradients]]]:
        """Differentiate each output, less their mean if `centred`."""

        def directions(outputs: Tensor) -> Tensor:
            size = outputs.shape[1]
            rows = torch.eye(size).to(outputs)
            if centred and size > 1:
                rows = rows - 1 / size
            return rows[:, None].expand(-1, *outputs.shape)

        size = batch.reader.schema.outputs * self.activations
        return (differentiate(rows, self.factors, directions) for rows in chunks(batch, size))


class Sampled(AllLayers):
    """The network runs once for each sample of its weights."""

    @cached_property
    def _drawn(self) -> dict[tuple[int, int], list[nn.Module]]:
        """The latest samples, by their number and their seed."""
        return {}

    def outputs(self, batch: Batch) -> Outputs:
        key = batch.samples or 20, batch.seed
        networks = self._drawn.get(key)
        if networks is None:
            generator = torch.Generator().manual_seed(batch.seed)
            self._drawn.clear()
            networks = [self._draw(batch.networks[0], generator) for _ in range(key[0])]
            self._drawn[key] = networks
        return Samples(torch.stack([batch.outputs(network) for network in networks]))

    def _draw(self, network: nn.Module, generator: torch.Generator) -> nn.Module:
        weights = {}
        for name, factors in self.factors.items():
            for kind, noise in factors.draw(self.prior, generator).items():
                mean = getattr(network.get_submodule(name), kind)
                weights[f"{name}.{kind}".lstrip(".")] = mean + noise.reshape(mean.shape).to(mean)
        return sharing(network, weights)


def chunks(batch: Batch, size: int) -> Iterator[Batch]:
    """Few enough rows for their gradients to fit into the memory."""
    return (replace(batch, x=x) for x in split(batch.x, max(1, _GRADIENTS_AT_ONCE // size)))
