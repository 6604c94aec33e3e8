"""The posteriors in a file of version 3."""

import torch

from rgpr.bases.dropout import Dropout
from rgpr.bases.ensemble import Members
from rgpr.bases.laplace.all_layers import Linearized, Sampled
from rgpr.bases.laplace.curvature import Factored, Full
from rgpr.bases.laplace.factors import Factors
from rgpr.bases.laplace.last_layer import LastLayer
from rgpr.bases.snapshots import Buffers, Snapshots
from rgpr.formula import Posterior, Tempered
from rgpr.gaussian_processes import Layer, OnFeatures, OnGrid, OnInputs, OnPatches, OnResiduals
from rgpr.intake.network.hooks import Site
from rgpr.loading.versions_1_and_2 import State


def posterior(name: str, arguments: State, state: State) -> Posterior:
    """That of the base method `name`."""
    bias = state["_bias"] and state["_bias"]["bias"]
    match name:
        case "PointEstimate" | "TemperatureScaling":
            return Tempered(state.get("temperature", 1.0), bias)
        case "Ensemble":
            return Members()
        case "MCDropout":
            return Dropout(state["_masks_by_position"])
        case "LastLayerLaplace":
            kind = Full if arguments["structure"] == "full" else Factored
            return LastLayer(
                prior=state["_prior"],
                noise=state["_curvature_noise"],
                head=Site(*state["_head"]),
                curvature=kind(**state["_curvature"]),
                feature_units=state["_column_units"],
                output_units=state["_output_units"],
                temperature=state["temperature"],
                bias=bias,
                shared=state["_isotropic"],
            )
        case "KroneckerLaplace":
            factors = {layer: _factors(**each) for layer, each in state["_factors"].items()}
            form = Linearized if arguments["predictive"] == "linearized" else Sampled
            return form(state["_prior"], state["_curvature_noise"], factors, state["_activations"])
        case "SWAG":
            return _snapshots(arguments, state)
    return _gaussian_process(name, arguments, state)


def _factors(bias_values: object = None, **tensors: torch.Tensor) -> Factors:
    return Factors(**tensors, has_bias=bias_values is not None)


def _snapshots(arguments: State, state: State) -> Snapshots:
    return Snapshots(
        **{name: arguments[name] for name in ("rank", "scale", "samples", "seed")},
        count=state["snapshots"],
        mean=state["_mean"],
        squares=state["_squares"],
        deviations=state["_deviations"],
        buffers=Buffers(state["_buffers"], state["_still"], state["_others"], state["_statistics"]),
        collected=state["_collected"],
        merged=state["_merged"],
    )


def _gaussian_process(name: str, arguments: State, state: State) -> Posterior:
    """Its trained parts are stored under the names that GPyTorch gave them."""
    layout, parts = state["_layout"], state["parts"]
    own = {key.rpartition(".")[2]: value for key, value in parts.items() if key.startswith("gp.")}
    lengths = [value.flatten() for key, value in parts.items() if key.endswith("raw_lengthscale")]
    layer = Layer(
        inducing=own["inducing_points"],
        raw_scale=own["raw_outputscale"],
        raw_lengths=torch.cat(lengths) if lengths else None,
        mean=own["variational_mean"],
        root=own["chol_variational_covar"],
        second_from=-len(layout["spread"]) if len(lengths) == 2 else 0,
    )
    common, size = (layer, state["_holds_rows"]), layout["spread"]
    weights = {
        k.removeprefix("backbone."): v for k, v in parts.items() if k.startswith("backbone.")
    }
    match name:
        case "SVGP":
            return OnInputs(*common, layout["shift"], layout["scale"], layout["offset"], size)
        case "ConvGP":
            patches = arguments["patch"], arguments["stride"], parts["sum.0"]
            return OnPatches(*common, *patches, layout["scale"], layout["offset"], size)
        case "BNO":
            return OnResiduals(*common, layout["units"], size)
        case "GPDNN":
            head = Site(*state["_head"])
            return OnFeatures(*common, head, weights, layout["scale"], layout["offset"], size)
        case "SVDKL":
            grid = layout["centre"], layout["radius"]
            mixing = parts["mixing.weight"], parts["mixing.bias"], layout["units"]
            return OnGrid(layer, False, Site(*state["_head"]), weights, *grid, *mixing)
    raise ValueError(f"The file holds a {name}, which this rgpr does not know.")
