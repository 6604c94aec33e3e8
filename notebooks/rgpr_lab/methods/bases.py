"""Every base method with the experiments' settings, fitted once and then cached."""

from __future__ import annotations

import ast
import hashlib
import inspect
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from filelock import FileLock
from torch import nn

import rgpr
from rgpr_lab.data.datasets import Pair, Splits
from rgpr_lab.experiments import environment
from rgpr_lab.experiments.checks import choice
from rgpr_lab.networks import given
from rgpr_lab.networks.given import Given
from rgpr_lab.networks.recipes import Recipe
from rgpr_lab.results import Run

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
Builder = Callable[..., rgpr.BaseMethod]  # which takes the arguments of `build`


def chosen(methods: str, recipe: Recipe | Given) -> list[str]:
    """The names in a comma-separated list.

    "all" is every one that the network allows, and "auto" those that the paper's tables on outlier
    detection put beside LLL.
    """
    absent = {"MC dropout": recipe.architecture != "lenet", "Ensemble": isinstance(recipe, Given)}
    valid = [name for name in NAMES if not absent.get(name)]
    if methods == "all":
        return valid
    if methods == "auto":
        ensemble = ["Ensemble"] * (recipe.architecture in ("lenet", "resnet18"))
        return ["MAP", "Temperature", *ensemble, "BNO"]
    return list(dict.fromkeys(choice("method", name.strip(), valid) for name in methods.split(",")))


def each(
    names: list[str], recipe: Recipe | Given, data: Splits, run: Run, builder: Builder | None = None
) -> Iterator[tuple[str, rgpr.BaseMethod]]:
    """Fit or load one base after another, and tell `run` which network it stands on."""
    builder = builder or build
    for name in names:
        sources: Sequence[Recipe | Given] = [recipe]
        if isinstance(recipe, Recipe):
            others = {
                "MC dropout": [replace(recipe, dropout=0.25)],
                "Ensemble": members(recipe, run),
            }
            sources = others.get(name, sources)
        networks = [given.network(source, data, run.device) for source in sources]
        run.using(data.title, sources[0].title, data.fingerprint)
        rows, options = _schedule(name, data, run)
        path = cache_file(builder, name, rows, run, sources[0].describe(data), options)
        yield name, cached(path, builder, name, networks, rows, options)
    run.using(data.title, recipe.title, data.fingerprint)


def _schedule(name: str, data: Splits, run: Run) -> tuple[Splits, dict[str, Any]]:
    """The data that a method is fitted on in this profile, and its further arguments of `build`."""
    size = run.profile
    options: dict[str, Any] = {"seed": run.seed}
    if name == "SWAG":
        options |= {
            "epochs": size.swag_epochs,
            "scale": {"mnist": 0.15, "cifar100": 0.25}.get(data.name, 0.5),  # the authors' values
            "snapshots_per_epoch": size.snapshots_per_epoch,
            "statistics_batches": size.statistics_batches,
        }
    elif name in ("SVDKL", "BNO"):
        (x, y), generator = data.train, torch.Generator().manual_seed(run.seed)
        rows = torch.randperm(len(x), generator=generator)[: size.gp_rows]
        data, options["epochs"] = replace(data, train=(x[rows], y[rows])), size.gp_epochs
    return data, options


def members(recipe: Recipe, run: Run) -> list[Recipe]:
    """Of an ensemble. Their seeds are far apart, so that no two runs of a sweep share one."""
    return [replace(recipe, seed=recipe.seed + 1000 * i) for i in range(run.profile.members)]


def code(function: Callable[..., object]) -> str:
    """What a function does, without its signature, docstring, layout and comments."""
    definition: Any = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    body = definition.body[bool(function.__doc__) :]
    return ast.unparse(body)


def cache_file(
    builder: Builder, name: str, data: Splits, run: Run, trained_by: str, options: dict[str, Any]
) -> Path:
    """Where the method `name` is kept. New settings, or new code that fits, give a new name."""
    files = sorted([*environment.LIBRARY.rglob("*.py"), *Path(__file__).parent.glob("*.py")])
    settings = (code(builder), name, trained_by, data.fingerprint, options, run.device.type)
    key = hashlib.sha256(b"".join(path.read_bytes() for path in files) + repr(settings).encode())
    path = environment.cache_folder() / "bases" / f"{key.hexdigest()[:16]}.safetensors"
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def cached(
    path: Path,
    builder: Builder,
    name: str,
    networks: list[nn.Module],
    data: Splits,
    options: dict[str, Any],
) -> rgpr.BaseMethod:
    """Load the method `name`, after fitting it if `path` does not hold it."""
    with FileLock(path.with_suffix(".lock")):
        with suppress(FileNotFoundError, ValueError):  # or damaged, or of a network trained again
            return cast(rgpr.BaseMethod, rgpr.load(path, networks))
        path.unlink(missing_ok=True)
        builder(name, networks, data.train, data.validation, **options).save(path)
    return cast(rgpr.BaseMethod, rgpr.load(path, networks))


def build(
    name: str,
    networks: list[nn.Module],
    train: Pair,
    validation: Pair,
    seed: int = 0,
    epochs: int = 3,
    scale: float = 0.5,
    **more: Any,
) -> rgpr.BaseMethod:
    """The fitted base method. The far_away notebook shows this code, and runs its own copy."""
    network = networks[0]
    match name:
        case "MAP":
            return rgpr.PointEstimate(network)
        case "Temperature":
            return rgpr.TemperatureScaling(network).fit(validation)
        case "MC dropout":
            return rgpr.MCDropout(network)
        case "Ensemble":
            return rgpr.Ensemble(networks)
        case "LLL":
            return rgpr.LastLayerLaplace(network, prior_precision="evidence").fit(train)
        case "KFL" | "KFL linearised":
            predictive = "sampled" if name == "KFL" else "linearized"
            laplace = rgpr.KroneckerLaplace(network, "classification", 1e8, predictive, seed=seed)
            return laplace.fit(train).tune(validation)  # tuning widens the narrow prior
        case "SWAG":
            swag = rgpr.SWAG(network, scale=scale, samples=10, seed=seed)
            return swag.fit(train, epochs, lr=0.01, **more)
    method = rgpr.gp.SVDKL(network) if name == "SVDKL" else rgpr.gp.BNO(network)
    return method.fit(train, epochs=epochs, lr=0.02, seed=seed)
