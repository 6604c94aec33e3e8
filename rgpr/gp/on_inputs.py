"""The GP methods whose kernel reads the inputs."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from rgpr.checks import choice, count
from rgpr.gaussian_processes import OnInputs, OnPatches, OnResiduals, flat_inputs, patches_of
from rgpr.gp.starting import centred_on, groups, median_length, prior_layer, spread
from rgpr.gp.variational import Start, Variational
from rgpr.intake.data.batches import Data
from rgpr.intake.data.inputs import FIRST, Example, named
from rgpr.intake.passes import Batch
from rgpr.sums.moments import ColumnUnits


class SVGP(Variational):
    """One GP per output with an RBF kernel on the standardised inputs, and no network.

    It is the sparse variational GP of Hensman et al. (2015). RGPR can tap only its input. Each
    inducing point starts as the mean of some neighbouring training rows.

    Args:
        likelihood: "classification" or "regression".
        inducing_points: How many, up to a fifth of the distinct rows.

    Examples:
        >>> base = rgpr.gp.SVGP(inducing_points=10).fit(train, epochs=10)
        >>> rgpr.metrics.accuracy(base.predict(x).probs, y) > 0.9
        True
    """

    def __init__(self, likelihood: str = "classification", *, inducing_points: int = 50) -> None:
        if isinstance(likelihood, nn.Module):
            raise TypeError(
                f"{type(self).__name__} takes no network. For a GP on one, use SVDKL, GPDNN or BNO."
            )
        self.inducing_points = count("inducing_points", inducing_points)
        self._start([], likelihood)

    def _observed(self, data: Data) -> Iterator[Example]:
        """Without a network, the targets say how many outputs there are."""
        outputs = 0
        for x, y in self.examples(data):
            outputs = max(
                outputs, y.shape[1] if y.is_floating_point() else max(2, int(y.max()) + 1)
            )
            yield x, y
        self.predictor.reader.note(outputs=outputs)

    def _columns(self, batch: Batch) -> list[Tensor]:
        return [named(batch.x)[FIRST]]

    def _first_posterior(self, y: Tensor, *columns: Tensor) -> Start:
        x = columns[0].reshape(len(y), -1)
        # A table's columns get scales of their own. An image's nearly constant pixels must not.
        centre, scale = x.mean(dim=0), spread(x if columns[0].ndim == 2 else x.flatten())
        points = (x - centre) / scale
        inducing = points[groups(points, self.inducing_points)].mean(dim=1)
        offset, size = self._target_units(y)
        layer = prior_layer(inducing, len(size), median_length(inducing), movable=True)
        return Start(OnInputs(layer, False, centre, scale, offset, size), size)

    def _target_units(self, y: Tensor) -> tuple[Tensor, Tensor]:
        if y.is_floating_point():
            return y.mean(dim=0), spread(y)
        ones = torch.ones(self.predictor.reader.schema.outputs, dtype=torch.float64)
        return 0 * ones, ones


class ConvGP(SVGP):
    """f(x) = Σₚ wₚ·g(xₚ): a weighted sum of one RBF GP g over an image's patches, per output.

    It is the convolutional GP of van der Wilk et al. (2017). There is no network, so RGPR can tap
    only the input. Each inducing point starts as the mean of some similar patches.

    Args:
        likelihood: "classification" or "regression".
        inducing_points: How many patches.
        patch: Their height and width.
        stride: The distance between neighbouring patches. The cost falls with its fourth power.

    Examples:
        >>> images, labels = torch.rand(40, 1, 8, 8), torch.arange(40) % 2
        >>> base = rgpr.gp.ConvGP(inducing_points=10, patch=3).fit((images, labels), epochs=1)
        >>> base.predict(images).probs.shape
        torch.Size([40, 2])
    """

    def __init__(
        self,
        likelihood: str = "classification",
        *,
        inducing_points: int = 100,
        patch: int = 5,
        stride: int = 1,
    ) -> None:
        super().__init__(likelihood, inducing_points=inducing_points)
        self.patch, self.stride = count("patch", patch), count("stride", stride)

    def _first_posterior(self, y: Tensor, *columns: Tensor) -> Start:
        scale = spread(columns[0].flatten())
        images = columns[0][: max(self.inducing_points, 100)] / scale
        patches = patches_of(images, self.patch, self.stride)
        distinct = patches.flatten(0, 1).unique(dim=0)  # Or most would be blank.
        drawn = distinct[torch.randperm(len(distinct))[: 20 * self.inducing_points]]
        inducing = drawn[groups(drawn, self.inducing_points)].mean(dim=1)
        offset, size = self._target_units(y)
        layer = prior_layer(inducing, len(size), median_length(inducing), movable=True)
        over_patches = self.patch, self.stride, nn.Parameter(patches.new_ones(patches.shape[1]))
        posterior = OnPatches(centred_on(layer, None), False, *over_patches, scale, offset, size)
        return Start(posterior, size)


class BNO(Variational):
    """One variational GP per output on the inputs, with the frozen network as its mean.

    It is Blight and Ott's method (1975). The inputs must be numbers of a fixed shape; a table's
    columns are divided by their spread. Each inducing point is the mean of some neighbouring rows.

    Args:
        network: A trained network.
        likelihood: "classification" or "regression".
        kernel: "dscs", or "rio" for the sum of an RBF kernel on the inputs and one on the
            network's outputs (Qiu et al., 2020).
        inducing_points: How many, up to a fifth of the distinct rows.

    Examples:
        >>> base = rgpr.gp.BNO(network, inducing_points=10).fit(train, epochs=3)
        >>> rgpr.metrics.accuracy(base.predict(x).probs, y) > 0.9
        True
    """

    def __init__(
        self,
        network: nn.Module,
        likelihood: str = "classification",
        *,
        kernel: str = "dscs",
        inducing_points: int = 64,
    ) -> None:
        super().__init__(network, likelihood)
        self.kernel = choice("kernel", kernel, ("dscs", "rio"))
        self.inducing_points = count("inducing_points", inducing_points)

    def _columns(self, batch: Batch) -> list[Tensor]:
        inputs = flat_inputs(batch)
        return [batch.reader.finite(batch.outputs()), *inputs]

    def _first_posterior(self, y: Tensor, *columns: Tensor) -> Start:
        outputs, x = columns[0], torch.cat(columns[1:], dim=1).double()
        is_table = all(len(shape) < 2 for shape in self.predictor.reader.schema.shapes.values())
        units = ColumnUnits().add(x).units if is_table else torch.ones_like(x[0])
        rows = groups(x / units, self.inducing_points)
        inducing, ones = (x / units)[rows].mean(dim=1), torch.ones_like(outputs[0])
        layer = prior_layer(inducing, len(ones), None, movable=False)
        if self.kernel == "rio":
            of_outputs = spread(y) if y.is_floating_point() else ones
            halves = [inducing, (outputs / of_outputs)[rows].mean(dim=1)]
            lengths = torch.cat([median_length(half) for half in halves])
            inducing, units = torch.cat(halves, dim=1), torch.cat([units, of_outputs])
            layer = prior_layer(inducing, len(ones), lengths, movable=False, second_from=-len(ones))
        size = spread(y - outputs) if y.is_floating_point() else ones
        return Start(OnResiduals(layer, False, units, size), size)
