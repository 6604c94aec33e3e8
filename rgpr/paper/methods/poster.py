"""The CNN+GP poster's models and competitors, all trained on the same data for the same epochs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

import rgpr
from rgpr import cnngp, metrics
from rgpr._core.arguments import choice
from rgpr._network import training
from rgpr.paper.data.datasets import Splits
from rgpr.paper.methods import bases
from rgpr.paper.networks import architectures, backbones
from rgpr.paper.networks.recipes import Recipe, trained
from rgpr.paper.results import Run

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
_HIDDEN_LAYERS = {"deep": 0, "shallow": 1, "alexnet": 2}  # of a dense head
_HEADS = {"CNN+GP (RF)": "RF", "CNN+GP (SORF)": "SORF"}
_FEATURES: dict[str, Callable[[int, int], nn.Module]] = {
    "RF": partial(cnngp.RandomFeatures, omega="variational", keep=1.0),
    "SORF": partial(cnngp.SORF, diagonals="dropout"),
}


@dataclass(frozen=True)
class PosterRecipe(Recipe):
    """A backbone ("shallow", "deep" or "alexnet") and a head, trained on the ELBO."""

    batch_size: int = 100
    weight_decay: float = 0.0  # the KL term takes its place
    depth: int = 1  # GP layers
    blocks: int = 1  # in each stage of the ResNet
    features: int = 0  # the width of Φ, and of a dense head's hidden layers
    head: str = "dense"  # or "RF" or "SORF"

    @property
    def title(self) -> str:
        """The backbone and the training; a method's name gives its head."""
        name = {"shallow": "LeNet", "deep": f"ResNet-{6 * self.blocks + 2}", "alexnet": "AlexNet"}
        size = f"width {self.width} with {self.features:,} features"
        return f"{name[self.architecture]} of {size}, {self.epochs} epochs"

    def build(self, data: Splits) -> nn.Module:
        """The untrained network."""
        x, keep = data.train[0][:1], 1 - self.dropout
        builders = {"shallow": backbones.shallow, "alexnet": backbones.alexnet}
        builder = builders.get(self.architecture, partial(backbones.deep, blocks=self.blocks))
        with training.seeded(self.seed):
            backbone = builder(x.shape[1], self.width)
            size = backbone.eval()(x).shape[1]
            if self.head == "dense":
                hidden = [self.features] * _HIDDEN_LAYERS[self.architecture]
                head = architectures.mlp(size, *hidden, data.outputs)
                return cnngp.with_dropout(nn.Sequential(backbone, head), keep).train()
            gp = cnngp.GPHead(
                size,
                data.outputs,
                self.features,
                depth=self.depth,
                keep=keep,
                features=_FEATURES[self.head],
            )
            return nn.Sequential(cnngp.with_dropout(backbone, keep), gp).train()

    def loss(self, network: nn.Module, x: Tensor, y: Tensor, rows: int) -> Tensor:
        """−ELBO / n. Without dropout that is the usual loss under the same prior."""
        return -cnngp.elbo(network, x, y, rows) / rows

    def for_method(self, method: str) -> PosterRecipe:
        """The network that `method` trains or starts from."""
        if method in ("SVDKL", "GPDNN"):  # they train for the other half together with their GP
            return replace(self, epochs=self.epochs // 2)
        if method == "MC dropout" or method in _HEADS:
            return replace(self, dropout=0.5, head=_HEADS.get(method, "dense"))
        return self


_SIZES = {  # (profile, backbone): width, features, epochs
    ("quick", "shallow"): (16, 128, 10),
    ("quick", "alexnet"): (8, 128, 10),
    ("cpu", "shallow"): (32, 512, 40),
    ("cpu", "deep"): (16, 256, 24),
    ("cpu", "alexnet"): (16, 1024, 30),
    ("paper", "shallow"): (64, 4096, 300),
    ("paper", "deep"): (16, 256, 300),
    ("paper", "alexnet"): (64, 4096, 300),
}


def recipe(profile: str, backbone: str, seed: int) -> PosterRecipe:
    """How a profile trains the plain CNN. Short runs need a higher, decaying rate."""
    valid = [name for each, name in _SIZES if each == profile]
    width, features, epochs = _SIZES[profile, choice(f"{profile} architecture", backbone, valid)]
    full = PosterRecipe(backbone, width, epochs, features=features, seed=seed)
    if profile == "paper":
        return replace(full, schedule="constant", blocks=5)
    return replace(full, lr=1e-2, bfloat16=profile == "cpu")


def training_sizes(profile: str, data: Splits) -> list[int]:
    """The training-set sizes of Fig. 1, in rising order. The other figures use the last."""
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


def each(
    names: list[str], plain: PosterRecipe, data: Splits, run: Run
) -> Iterator[tuple[str, rgpr.BaseMethod]]:
    """Train or load one method after another, and tell `run` what it stands on."""
    for method in names:
        own = plain.for_method(method)
        trunk = [] if method == "ConvGP" else [trained(own, data, run.device)]
        fit = partial(_fit, method, trunk, plain, data, run)
        title = plain.title if trunk else f"ConvGP without a network, {plain.epochs} epochs"
        run.using(data.title, title, data.fingerprint)
        yield method, bases.cached(fit, trunk, method, plain, data, run).to(run.device)
    run.using(data.title, plain.title, data.fingerprint)


def _fit(
    method: str, trunk: list[nn.Module], plain: PosterRecipe, data: Splits, run: Run
) -> rgpr.BaseMethod:
    def train(
        model: rgpr.gp.ConvGP | rgpr.gp.SVDKL | rgpr.gp.GPDNN, epochs: int
    ) -> rgpr.BaseMethod:
        return model.fit(data.train, epochs=epochs, lr=0.1, batch_size=100, seed=run.seed)

    match method:
        case "CNN":
            return rgpr.PointEstimate(trunk[0])
        case "Temperature":
            return rgpr.TemperatureScaling(trunk[0]).fit(data.validation)
        case "SVDKL" | "GPDNN":
            kind = rgpr.gp.SVDKL if method == "SVDKL" else rgpr.gp.GPDNN
            return train(kind(trunk[0]), plain.epochs - plain.for_method(method).epochs)
        case "ConvGP":
            points, stride = (750, 1) if run.profile.name == "paper" else (100, 3)
            model = rgpr.gp.ConvGP(inducing_points=points, patch=7, stride=stride)
            return train(model.to(run.device), plain.epochs)
    return rgpr.MCDropout(trunk[0])
