"""The GP methods whose kernel reads the features of a network, which trains with them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from rgpr.bases.table_units import TableUnits
from rgpr.bases.training import start_training, trainable_copy
from rgpr.checks import count
from rgpr.gaussian_processes import MARGIN, OnFeatures, OnGrid
from rgpr.gp.starting import centred_on, groups, median_length, prior_layer, spread
from rgpr.gp.variational import Start, Variational, parameters_of
from rgpr.intake.data.batches import Data
from rgpr.intake.data.inputs import Example
from rgpr.intake.network.copies import duplicate
from rgpr.intake.network.hooks import Site
from rgpr.intake.passes import Batch
from rgpr.precision import EXACT


class OnBackbone(Variational):
    """A copy of the network trains too, at 1/200 of the GP's learning rate."""

    _STEPS = 300

    def _head(self) -> Site:
        return self.predictor.reader.traced.required_head(type(self).__name__)

    def _observed(self, data: Data) -> Iterator[Example]:
        self._units = TableUnits(self.predictor.reader)
        return self._units.measuring(self.examples(data))

    def _columns(self, batch: Batch) -> list[Tensor]:
        seen = batch.run(head=self._head())
        assert seen.features is not None
        return [batch.reader.finite(seen.features), batch.reader.finite(seen.outputs)]

    def _backbones(self) -> list[nn.Module]:
        backbone = trainable_copy(self.network)
        start_training(backbone, self.network)
        return [backbone]

    def _optimizer(self, posterior: Any, backbones: list[nn.Module], lr: float) -> Any:
        mixing = parameters_of(replace(posterior, layer=None))
        optimizer = torch.optim.Adam(parameters_of(posterior.layer), lr)
        optimizer.add_param_group({"params": backbones[0].parameters(), "lr": lr / 200})
        optimizer.add_param_group({"params": mixing, "lr": lr / 10})
        weights = list(self._units.weights(backbones[0]))

        def convert(power: int) -> None:  # Adam's steps have one size, whatever a weight's unit.
            for weight, units in weights:
                weight.data *= units**power
                if weight.grad is not None:
                    weight.grad /= units**power

        optimizer.register_step_pre_hook(lambda *_: convert(1))
        optimizer.register_step_post_hook(lambda *_: convert(-1))
        return optimizer

    def _trained(self, posterior: Any, backbones: list[nn.Module]) -> dict[str, Any]:
        network = duplicate(backbones[0]).eval()
        posterior = super()._trained(posterior, backbones)["posterior"]
        weights = dict(network.state_dict())
        return {"posterior": replace(posterior, backbone=weights), "networks": [network]}


class GPDNN(OnBackbone):
    """One GP per output, with an RBF kernel on the features of the last layer.

    It is the method of Bradshaw et al. (2017). `fit` trains a copy of the network with the GPs, at
    1/200 of their learning rate. Each inducing point starts as the mean features of some training
    rows, and its value as their mean output.

    Args:
        network: A trained network whose last layer is an `nn.Linear`.
        likelihood: "classification" or "regression".
        inducing_points: How many, up to a fifth of the distinct rows.

    Examples:
        >>> base = rgpr.gp.GPDNN(network, inducing_points=20).fit(train, epochs=3)
        >>> rgpr.metrics.accuracy(base.predict(x).probs, y) > 0.9
        True
    """

    def __init__(
        self, network: nn.Module, likelihood: str = "classification", *, inducing_points: int = 100
    ) -> None:
        super().__init__(network, likelihood)
        self.inducing_points = count("inducing_points", inducing_points)

    def _first_posterior(self, y: Tensor, *columns: Tensor) -> Start:
        features, outputs = columns
        scale = spread((features - features.mean(dim=0)).flatten())
        offset, size = outputs.mean(dim=0), spread(outputs)
        rows = groups(features, self.inducing_points)
        inducing = features[rows].mean(dim=1) / scale
        layer = prior_layer(inducing, len(size), median_length(inducing), movable=True)
        layer = centred_on(layer, (outputs[rows].mean(dim=1) - offset) / size, jitter=1e-3)
        return Start(OnFeatures(layer, False, self._head(), {}, scale, offset, size), size)


class SVDKL(OnBackbone):
    """One 1-D RBF GP per feature of the last layer, on a grid, and a linear mix of these GPs.

    It is stochastic variational deep kernel learning (Wilson et al., 2016). `fit` trains a copy of
    the network with the GPs, at 1/200 of their learning rate. Each GP starts as the identity and
    the mix as the last layer, so training starts from the network's own predictions. Features
    beyond the grid are clamped to it; RGPR taps them before that.

    Args:
        network: A trained network whose last layer is an `nn.Linear`.
        likelihood: "classification" or "regression".
        grid_size: Inducing points per feature.

    Examples:
        >>> base = rgpr.gp.SVDKL(network, grid_size=16).fit(train, epochs=3)
        >>> rgpr.metrics.accuracy(base.predict(x).probs, y) > 0.9
        True
    """

    def __init__(
        self, network: nn.Module, likelihood: str = "classification", *, grid_size: int = 64
    ) -> None:
        super().__init__(network, likelihood)
        self.grid_size = count("grid_size", grid_size, minimum=4)

    def _first_posterior(self, y: Tensor, *columns: Tensor) -> Start:
        features, outputs = columns
        low, high = features.aminmax(dim=0)
        centre, radius = (high + low) / 2, (high - low) / 2
        radius = radius.clamp(min=0.1 * radius.mean().item() or 1.0)
        grid = torch.linspace(-MARGIN, MARGIN, self.grid_size, dtype=torch.float64)[:, None]
        layer = centred_on(prior_layer(grid, len(centre), grid.new_zeros(1), movable=False), grid)
        noise = units = torch.ones_like(outputs[0])
        if y.is_floating_point():
            noise, units = spread(y - outputs), spread(y)
        last: Any = self.network.get_submodule(self._head().module)
        at_centre = EXACT(last.weight) @ centre + (0 if last.bias is None else EXACT(last.bias))
        weight = nn.Parameter(EXACT(last.weight) * radius / units[:, None])
        mixing = weight, nn.Parameter(at_centre / units), units
        return Start(OnGrid(layer, False, self._head(), {}, centre, radius, *mixing), noise)
