"""The CNN+GP poster's models and competitors, all trained on the same data for the same epochs."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor, nn

import rgpr
from rgpr import metrics
from rgpr_lab.data.datasets import Pair, Splits
from rgpr_lab.experiments.files import write_atomically
from rgpr_lab.methods import bases
from rgpr_lab.networks.poster_recipes import CURVE_ROWS as CURVE_ROWS
from rgpr_lab.networks.poster_recipes import WITH_DROPOUT as WITH_DROPOUT
from rgpr_lab.networks.poster_recipes import Assembler, curve_point
from rgpr_lab.networks.poster_recipes import PosterRecipe as PosterRecipe
from rgpr_lab.networks.poster_recipes import recipe as recipe
from rgpr_lab.networks.recipes import learning_curve, trained
from rgpr_lab.results import Run

METHODS = (
    "CNN",
    "Temperature",
    "MC dropout",
    "SVDKL",
    "GPDNN",
    "ConvGP",
    "CNN+GP (RF)",
    "CNN+GP (SORF)",
)
BINS = 20  # of the poster's ECE
_RESAMPLES = 200


def training_sizes(profile: str, data: Splits) -> list[int]:
    """The usual training-set sizes of Fig. 1, rising."""
    rows = len(data.train[0])
    sizes = {"quick": [500, 2000], "cpu": [2500, 10_000]}
    return sizes.get(profile, [rows // 8, rows // 4, rows // 2, rows])


def methods(plain: PosterRecipe, *, largest: bool) -> list[str]:
    """Who competes at one training size. As on the poster, SVDKL is not a curve of Fig. 1."""
    absent = {"ConvGP": plain.architecture != "shallow", "SVDKL": not largest}
    return [method for method in METHODS if not absent.get(method)]


def scores(probs: Tensor, labels: Tensor) -> dict[str, float]:
    """The poster's four scores, and the mean confidence."""
    return {
        "ERR": 1 - metrics.accuracy(probs, labels),
        "MNLL": metrics.nll(probs, labels),
        "ECE": metrics.ece(probs, labels, BINS),
        "Brier": metrics.brier(probs, labels),
        "MMC": metrics.mmc(probs),
    }


def margins(probs: Tensor, labels: Tensor, seed: int) -> dict[str, float]:
    """Half the width of each score's 95 % bootstrap interval over the test images."""
    generator, rows = torch.Generator().manual_seed(seed), len(labels)
    draws = torch.randint(rows, (_RESAMPLES, rows), generator=generator)
    probs, labels = probs.cpu(), labels.cpu()
    again = pd.DataFrame([scores(probs[drawn], labels[drawn]) for drawn in draws])
    return {str(name): 1.96 * spread for name, spread in again.std().items()}


def depths(profile: str) -> list[int]:
    """The numbers of GP layers in Fig. 3."""
    return [1, 2, 3, 4, 5] if profile == "paper" else [1, 2, 3]


def subset(data: Splits, rows: int) -> Splits:
    """`data` with a fixed random choice of its training rows; smaller choices lie within larger."""
    x, y = data.train
    if rows >= len(x):
        return data
    chosen = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))[:rows]
    title = f"{data.title.split(' subset')[0]} subset ({rows:,} training images)"
    return replace(data, title=title, train=(x[chosen], y[chosen]))


class Fitted(NamedTuple):
    """A method, and its validation NLL after each epoch if its recipe is `watched`."""

    model: rgpr.BaseMethod
    curve: list[float]


def fitted(
    method: str,
    plain: PosterRecipe,
    data: Splits,
    run: Run,
    assemblers: Mapping[str, Assembler] | None = None,
    builder: bases.Builder | None = None,
    keep: float | None = None,
) -> Fitted:
    """Train or load one method, and tell `run` what it stands on.

    Args:
        method: Its name.
        plain: How the plain CNN is trained.
        data: What it is trained on.
        run: The notebook's.
        assemblers: By method, what makes its network. One that has none starts from the CNN's.
        builder: Makes a method from its trained network, and the epochs that are left for its GP.
        keep: In place of the poster's keep probability. An assembler gets it as a keyword.
    """
    assembler: Any = assemblers.get(method, assemblers.get("CNN")) if assemblers else None
    own = plain.for_method(method) if keep is None else plain.for_method(method, keep)
    if assembler:
        own = replace(own, assembler=assembler if keep is None else partial(assembler, keep=keep))
    trunk = [] if method == "ConvGP" else [trained(own, data, run.device)]
    title = plain.title if trunk else f"ConvGP without a network, {plain.epochs} epochs"
    run.using(data.title, title, data.fingerprint)
    left = plain.epochs - own.epochs * len(trunk)
    options: dict[str, Any] = {"seed": run.seed, "epochs": left, "device": run.device}
    options |= {"points": 750, "stride": 1} if run.profile.name == "paper" else {}
    builder = builder or build
    path = bases.cache_file(builder, method, data, run, own.describe(data), options)
    notes = path.with_suffix(".json")
    points: list[float] = []

    def note(model: rgpr.BaseMethod) -> None:
        points.append(curve_point(model, data))
        write_atomically(notes, json.dumps(points).encode())

    options["after_epoch"] = note if plain.watched else None
    model = bases.cached(path, builder, method, trunk, data, options)
    curve = learning_curve(own, data, run.device) if trunk else []
    curve += json.loads(notes.read_bytes()) if notes.exists() else []
    return Fitted(model.to(run.device), curve)


def each(
    names: list[str],
    plain: PosterRecipe,
    data: Splits,
    run: Run,
    assemblers: Mapping[str, Assembler] | None = None,
    builder: bases.Builder | None = None,
) -> Iterator[tuple[str, rgpr.BaseMethod]]:
    """One `fitted` method after another."""
    for method in names:
        yield method, fitted(method, plain, data, run, assemblers, builder).model
    run.using(data.title, plain.title, data.fingerprint)


def build(
    name: str,
    networks: list[nn.Module],
    train: Pair,
    validation: Pair,
    seed: int = 0,
    epochs: int = 3,
    points: int = 100,
    stride: int = 3,
    device: str | torch.device = "cpu",
    **more: Any,
) -> rgpr.BaseMethod:
    """The fitted method. The cnn_gp_calibration notebook shows this code, and runs its own copy."""
    match name:
        case "CNN":
            return rgpr.PointEstimate(networks[0])
        case "Temperature":
            return rgpr.TemperatureScaling(networks[0]).fit(validation)
        case "MC dropout" | "CNN+GP (RF)" | "CNN+GP (SORF)":
            return rgpr.MCDropout(networks[0])
    model = (
        rgpr.gp.ConvGP(inducing_points=points, patch=7, stride=stride).to(device)
        if name == "ConvGP"
        else (rgpr.gp.SVDKL(networks[0]) if name == "SVDKL" else rgpr.gp.GPDNN(networks[0]))
    )
    return model.fit(train, epochs=epochs, lr=0.1, batch_size=100, seed=seed, **more)
