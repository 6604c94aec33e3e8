"""Base methods from fitted laplace-torch objects."""

from typing import Any, NoReturn

import torch

from rgpr.bases.laplace.curvature import STRUCTURES, Curvature, Factored, Full
from rgpr.bases.laplace.last_layer import LastLayer, LastLayerLaplace
from rgpr.bases.method import BaseMethod
from rgpr.formula import Posterior, Tempered
from rgpr.intake.data.inputs import Inputs, Nested
from rgpr.intake.data.schema import Schema
from rgpr.intake.network.copies import duplicate
from rgpr.intake.network.hooks import Site
from rgpr.intake.network.running import prepared
from rgpr.likelihoods import Classes, Numbers
from rgpr.outputs import Gaussian
from rgpr.precision import EXACT
from rgpr.predictor import Predictor
from rgpr.torch_settings import callers_device, shielded


def from_laplace(laplace: Any) -> BaseMethod:
    """Turn a fitted laplace-torch object into a fitted base method, for `RGPR`.

    A last-layer approximation with one prior precision becomes a `LastLayerLaplace` with the same
    posterior. Any other kind goes on computing its linearised predictive in laplace-torch, and
    cannot be saved or moved by rgpr.

    Args:
        laplace: What `laplace.Laplace(...)` returned, after its `fit`.

    Examples:
        >>> from laplace import Laplace
        >>> theirs = Laplace(network, "classification", "last_layer", "kron")
        >>> theirs.fit(torch.utils.data.DataLoader(list(zip(*train)), batch_size=100))
        >>> converted = rgpr.RGPR(rgpr.from_laplace(theirs)).fit(train)
        >>> rgpr.metrics.accuracy(converted.predict(x).probs, y) > 0.9
        True
    """
    if not hasattr(laplace, "_glm_predictive_distribution"):
        raise TypeError(f"from_laplace takes a laplace.Laplace, not a {type(laplace).__name__}.")
    if not getattr(laplace, "n_data", 0):
        raise RuntimeError("from_laplace needs a fitted object: call its fit(train_loader) first.")
    if laplace.likelihood not in (Classes.NAME, Numbers.NAME):
        raise ValueError(
            f"from_laplace supports classification and regression, not {laplace.likelihood!r}."
        )
    with shielded():
        noise = None
        if laplace.likelihood == Numbers.NAME:
            noise = EXACT(torch.as_tensor(laplace.sigma_noise)).expand(laplace.n_outputs).clone()
        likelihood = Classes() if noise is None else Numbers(noise)
        base: BaseMethod
        posterior: Posterior = Tempered()
        weights, structure = getattr(laplace, "_key", (None, None))
        if weights == "last_layer" and structure in STRUCTURES and _is_plain(laplace):
            network, layer = laplace.model.model, laplace.model.last_layer
            prior = torch.as_tensor(laplace.prior_precision).flatten()[0].item()
            base = LastLayerLaplace(network, likelihood.NAME, prior, structure)
            name = next(name for name, module in network.named_modules() if module is layer)
            head, curvature = Site(name, 0, "input"), _curvature(laplace, structure)
            posterior = LastLayer(prior, noise, head, curvature)
        else:
            base = _LaplaceTorch(laplace, likelihood.NAME)
        reader = base.reader_for(Schema())
        base.predictor = Predictor(reader, reader.networks, likelihood, posterior, fitted=True)
    return base


def _is_plain(laplace: Any) -> bool:
    one_prior = len(torch.as_tensor(laplace.prior_precision).unique()) == 1
    return one_prior and not (getattr(laplace, "damping", False) or laplace.model.feature_reduction)


def _curvature(laplace: Any, structure: str) -> Curvature:
    matrix, layer = laplace.H * laplace._H_factor, laplace.model.last_layer
    if structure == "kron":
        (g, a), *bias = ([EXACT(v.detach()) for v in block] for block in matrix.eigenvalues)
        outputs, inputs = (EXACT(v.detach()) for v in matrix.eigenvectors[0])
        values = torch.cat([g[:, None] * a, *(block[0][:, None] for block in bias)], dim=1)
        return Factored(values, inputs, outputs)
    # laplace-torch lists all weights first. Here each output's bias follows its own weights.
    size = layer.weight.numel()
    order = torch.arange(size).view_as(layer.weight)
    if layer.bias is not None:
        order = torch.cat([order, size + torch.arange(len(order))[:, None]], dim=1)
    ordered = EXACT(matrix.detach())[order]
    return Factored(ordered) if structure == "diag" else Full.of(ordered[:, :, order])


class _LaplaceTorch(BaseMethod):
    """Asks laplace-torch for the Gaussian over the outputs."""

    def __init__(self, laplace: Any, likelihood: str | None) -> None:
        wrapped = hasattr(laplace.model, "last_layer") and hasattr(laplace.model, "model")
        super().__init__(laplace.model.model if wrapped else laplace.model, likelihood)
        self._laplace = duplicate(laplace)  # Or further training would reach its network.
        self._laplace.model.eval()

    def outputs(self, x: Inputs, samples: int | None, seed: int) -> Gaussian:
        if isinstance(x, Nested):
            raise TypeError(
                "This posterior lives in laplace-torch, to which rgpr passes one tensor alone. For "
                "several inputs, use LastLayerLaplace or KroneckerLaplace."
            )
        with torch.enable_grad(), callers_device():
            mean, covariance = self._laplace._glm_predictive_distribution(prepared(self.network, x))
        return Gaussian(mean.detach(), covariance.detach())

    def _refuse(self, *arguments: object, **keywords: object) -> NoReturn:
        raise TypeError(
            "This posterior lives in laplace-torch: fit, tune, move and save it there, then call "
            "from_laplace again. rgpr's LastLayerLaplace and KroneckerLaplace can do all of these."
        )

    fit = tune = to = saved = _refuse
