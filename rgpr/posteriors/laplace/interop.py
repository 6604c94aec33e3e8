"""Base methods from fitted laplace-torch objects."""

from __future__ import annotations

from typing import Any, NoReturn

import torch

from rgpr._core.constants import Constants
from rgpr._core.context import callers_device, evaluating
from rgpr._passes.data.nested import Inputs, Nested
from rgpr._passes.network.copies import duplicate
from rgpr._passes.network.running import prepare
from rgpr.likelihoods.outputs import Gaussian
from rgpr.posteriors.base import BaseMethod
from rgpr.posteriors.laplace.last_layer import LastLayerLaplace
from rgpr.posteriors.laplace.structures import Full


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
    likelihood = next(
        (k for k in ("classification", "regression") if laplace.likelihood == k), None
    )
    if likelihood is None:
        raise ValueError(
            f"from_laplace supports classification and regression, not {laplace.likelihood!r}."
        )
    with evaluating():
        noise = None
        if likelihood == "regression":
            noise = torch.as_tensor(laplace.sigma_noise).detach().cpu().double()
            noise = noise.expand(laplace.n_outputs).clone()
        base, state = _last_layer(laplace, likelihood) or (_LaplaceTorch(laplace, likelihood), {})
        noises = {"_noise_std": noise, "_curvature_noise": noise}
        untuned = {"_tuned": False, "_calibration": None, "_calibrated_for": None, "_bias": None}
        base._restore(state | noises | untuned | {"_fitted": True, "schema": {}})
    return base


def _last_layer(laplace: Any, likelihood: str) -> tuple[BaseMethod, dict[str, Any]] | None:
    """The same posterior as one of ours, with its state as a file would hold it."""
    weights, structure = getattr(laplace, "_key", (None, None))
    if weights != "last_layer" or structure not in ("kron", "full", "diag"):
        return None
    prior, layer = torch.as_tensor(laplace.prior_precision).unique(), laplace.model.last_layer
    if len(prior) > 1 or getattr(laplace, "damping", False) or laplace.model.feature_reduction:
        return None
    base = LastLayerLaplace(laplace.model.model, likelihood, prior.item(), structure)
    head = next(name for name, module in laplace.model.model.named_modules() if module is layer)
    curvature = laplace.H * laplace._H_factor
    # laplace-torch lists all weights, then all biases; here each output's bias follows its weights.
    size = layer.weight.numel()
    order = torch.arange(size).view_as(layer.weight)
    if layer.bias is not None:
        order = torch.cat([order, size + torch.arange(len(order))[:, None]], dim=1)
    if structure == "kron":
        (g, a), *bias = ([v.detach().double() for v in block] for block in curvature.eigenvalues)
        outputs, inputs = (v.detach().double() for v in curvature.eigenvectors[0])
        values = torch.cat([g[:, None] * a, *(block[0][:, None] for block in bias)], dim=1)
        parts = {"eigenvalues": values, "input_basis": inputs, "output_basis": outputs}
        ours = Constants(parts)
    elif structure == "diag":
        ours = Constants({"eigenvalues": curvature.detach().cpu().double()[order]})
    else:
        matrix = curvature.detach().cpu()[order][:, :, order]
        ours = Full.decompose([matrix])
    return base, {name: getattr(base, name) for name in base._STATE} | {
        "_head": [head, 0, "input"],
        "_curvature": ours,
    }


class _LaplaceTorch(BaseMethod):
    """Asks laplace-torch for the Gaussian over outputs."""

    def __init__(self, laplace: Any, likelihood: str) -> None:
        extractor = hasattr(laplace.model, "last_layer") and hasattr(laplace.model, "model")
        super().__init__(laplace.model.model if extractor else laplace.model, likelihood)
        self.laplace = duplicate(laplace)  # or further training would reach its network
        self.laplace.model.eval()

    def outputs(self, x: Inputs, samples: int | None, seed: int) -> Gaussian:
        if isinstance(x, Nested):
            raise TypeError(
                "This posterior lives in laplace-torch, to which rgpr passes one tensor alone. For "
                "several inputs, use LastLayerLaplace or KroneckerLaplace."
            )
        with torch.enable_grad(), callers_device():
            return Gaussian(*self.laplace._glm_predictive_distribution(prepare(self.network, x)))

    def _refuse(self, *arguments: object, **keywords: object) -> NoReturn:
        raise TypeError(
            "This posterior lives in laplace-torch: fit, tune, move and save it there, then call "
            "from_laplace again. rgpr's LastLayerLaplace and KroneckerLaplace can do all of these."
        )

    fit = tune = to = _entry = _refuse
