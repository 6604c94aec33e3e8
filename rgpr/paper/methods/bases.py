"""Every base method with the experiments' settings, fitted once and then cached."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from filelock import FileLock
from torch import nn

import rgpr
from rgpr._core.arguments import choice
from rgpr.experiments import environment
from rgpr.paper.data.datasets import Splits
from rgpr.paper.networks.recipes import Recipe, trained
from rgpr.paper.results import Run

NAMES = (
    "MAP",
    "Temperature",
    "MC dropout",
    "Ensemble",
    "LLL",
    "KFL",
    "KFL linearised",
    "SWAG",
    "SVDKL",
    "BNO",
)
SAMPLES = 10  # weight samples or dropout masks, as in the paper
_SWAG_SCALES = {"mnist": 0.15, "cifar100": 0.25}  # the authors'; 0.5 elsewhere


def chosen(methods: str, recipe: Recipe) -> list[str]:
    """The names in a comma-separated list; "all" is every one that the architecture allows."""
    valid = [name for name in NAMES if name != "MC dropout" or recipe.architecture == "lenet"]
    if methods == "all":
        return valid
    return list(dict.fromkeys(choice("method", name.strip(), valid) for name in methods.split(",")))


def each(
    names: list[str], recipe: Recipe, data: Splits, run: Run
) -> Iterator[tuple[str, rgpr.BaseMethod]]:
    """Fit or load one base after another, and tell `run` which network it stands on."""
    for name in names:
        recipes = [replace(recipe, dropout=0.25) if name == "MC dropout" else recipe]
        if name == "Ensemble":  # seeds far apart, so that no two runs of a sweep share a member
            recipes = [
                replace(recipe, seed=recipe.seed + 1000 * i) for i in range(run.profile.members)
            ]
        networks = [trained(member, data, run.device) for member in recipes]
        run.using(data.title, recipes[0].title, data.fingerprint)
        yield (
            name,
            cached(partial(_fit, name, networks, data, run), networks, name, recipe, data, run),
        )
    run.using(data.title, recipe.title, data.fingerprint)


def cached(
    fit: Callable[[], rgpr.BaseMethod],
    networks: list[nn.Module],
    name: str,
    recipe: Recipe,
    data: Splits,
    run: Run,
) -> rgpr.BaseMethod:
    """Load the method `name`, after fitting it if its settings or the code that fits are new."""
    patterns = ("*.py", "_*/*.py", "posteriors/**/*.py", "gp/*.py", "paper/methods/*.py")
    files = sorted(path for pattern in patterns for path in environment.PACKAGE.glob(pattern))
    settings = (name, recipe.describe(data), data.fingerprint, run.profile, run.device.type)
    key = hashlib.sha256(b"".join(path.read_bytes() for path in files) + repr(settings).encode())
    path = environment.cache_folder() / "bases" / f"{key.hexdigest()[:16]}.safetensors"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        with suppress(FileNotFoundError, ValueError):  # or damaged, or of a network trained again
            return cast(rgpr.BaseMethod, rgpr.load(path, networks))
        fit().save(path)
    return cast(rgpr.BaseMethod, rgpr.load(path, networks))


def _fit(name: str, networks: list[nn.Module], data: Splits, run: Run) -> rgpr.BaseMethod:
    network, profile, seed = networks[0], run.profile, run.seed
    match name:
        case "MAP":
            return rgpr.PointEstimate(network)
        case "Temperature":
            return rgpr.TemperatureScaling(network).fit(data.validation)
        case "MC dropout":
            return rgpr.MCDropout(network)
        case "Ensemble":
            return rgpr.Ensemble(networks)
        case "LLL":
            return rgpr.LastLayerLaplace(network).fit(data.train)
        case "KFL" | "KFL linearised":
            predictive = "sampled" if name == "KFL" else "linearized"
            laplace = rgpr.KroneckerLaplace(network, predictive=predictive, seed=seed)
            return laplace.fit(data.train).tune(data.validation)
        case "SWAG":
            scale = _SWAG_SCALES.get(data.name, 0.5)
            return rgpr.SWAG(network, scale=scale, samples=SAMPLES, seed=seed).fit(
                data.train,
                profile.swag_epochs,
                snapshots_per_epoch=profile.snapshots_per_epoch,
                statistics_batches=profile.statistics_batches,
            )
    x, y = data.train
    rows = torch.randperm(len(x), generator=torch.Generator().manual_seed(seed))[: profile.gp_rows]
    method = rgpr.gp.SVDKL(network) if name == "SVDKL" else rgpr.gp.BNO(network)
    return method.fit((x[rows], y[rows]), epochs=profile.gp_epochs, seed=seed)
