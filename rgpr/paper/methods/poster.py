"""The CNN+GP poster's models and competitors, all trained on the same data for the same epochs."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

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
Assembler = Callable[[nn.Module, int, int], nn.Module]  # from a backbone, its width, the classes


@dataclass(frozen=True)
class PosterRecipe(Recipe):
    """A backbone ("shallow", "deep" or "alexnet") and a head, trained on the ELBO."""

    batch_size: int = 100
    weight_decay: float = 0.0  # the KL term takes its place
    depth: int = 1  # GP layers
    blocks: int = 1  # in each stage of the ResNet
    features: int = 0  # the width of Φ, and of a dense head's hidden layers
    head: str = "dense"  # or "RF" or "SORF"
    assembler: Assembler | None = None  # a notebook's own, in place of `head`

    @property
    def title(self) -> str:
        """The backbone and the training; a method's name gives its head."""
        name = {"shallow": "LeNet", "deep": f"ResNet-{6 * self.blocks + 2}", "alexnet": "AlexNet"}
        size = f"width {self.width} with {self.features:,} features"
        return f"{name[self.architecture]} of {size}, {self.epochs} epochs"

    def build(self, data: Splits) -> nn.Module:
        """The untrained network."""
        x = data.train[0][:1]
        builders = {"shallow": backbones.shallow, "alexnet": backbones.alexnet}
        builder = builders.get(self.architecture, partial(backbones.deep, blocks=self.blocks))
        with training.seeded(self.seed):
            backbone = builder(x.shape[1], self.width)
            size = backbone.eval()(x).shape[1]
            return (self.assembler or self._assembled)(backbone, size, data.outputs).train()

    def describe(self, data: Splits) -> str:
        """With the network's layers, since a function has made them."""
        layers = hashlib.sha256(repr(self.build(data)).encode()).hexdigest()
        return Recipe.describe(replace(self, assembler=None, head=layers), data)

    def _assembled(self, backbone: nn.Module, size: int, classes: int) -> nn.Module:
        keep = 1 - self.dropout
        if self.head == "dense":
            hidden = [self.features] * _HIDDEN_LAYERS[self.architecture]
            head = architectures.mlp(size, *hidden, classes)
            return cnngp.with_dropout(nn.Sequential(backbone, head), keep)
        learnt = partial(cnngp.RandomFeatures, omega="variational", keep=1.0)
        kind: Any = learnt if self.head == "RF" else partial(cnngp.SORF, diagonals="dropout")
        gp = cnngp.GPHead(size, classes, self.features, depth=self.depth, keep=keep, features=kind)
        return nn.Sequential(cnngp.with_dropout(backbone, keep), gp)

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
        return replace(full, schedule="constant", blocks=5, bfloat16=True)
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
    names: list[str],
    plain: PosterRecipe,
    data: Splits,
    run: Run,
    assemblers: Mapping[str, Assembler] | None = None,
    builder: bases.Builder | None = None,
) -> Iterator[tuple[str, rgpr.BaseMethod]]:
    """Train or load one method after another, and tell `run` what it stands on.

    Args:
        names: Of the methods.
        plain: How the plain CNN is trained.
        data: What they are trained on.
        run: The notebook's.
        assemblers: By method, what makes its network. One that has none starts from the CNN's.
        builder: Makes a method from its trained network, and the epochs that are left for its GP.
    """
    for method in names:
        assembler = assemblers.get(method, assemblers.get("CNN")) if assemblers else None
        own = replace(plain.for_method(method), assembler=assembler)
        trunk = [] if method == "ConvGP" else [trained(own, data, run.device)]
        title = plain.title if trunk else f"ConvGP without a network, {plain.epochs} epochs"
        run.using(data.title, title, data.fingerprint)
        left = copy.copy(run)
        left.profile = replace(run.profile, gp_epochs=plain.epochs - own.epochs * len(trunk))
        model = bases.cached(builder or build, method, trunk, data, left, own.describe(data))
        yield method, model.to(run.device)
    run.using(data.title, plain.title, data.fingerprint)


def build(name: str, networks: list[nn.Module], data: Splits, run: Run) -> rgpr.BaseMethod:
    """The fitted method. The cnn_gp_calibration notebook shows this code, and runs its own copy."""
    match name:
        case "CNN":
            return rgpr.PointEstimate(networks[0])
        case "Temperature":
            return rgpr.TemperatureScaling(networks[0]).fit(data.validation)
        case "MC dropout" | "CNN+GP (RF)" | "CNN+GP (SORF)":
            return rgpr.MCDropout(networks[0])
    points, stride = (750, 1) if run.profile.name == "paper" else (100, 3)
    model = (
        rgpr.gp.ConvGP(inducing_points=points, patch=7, stride=stride).to(run.device)
        if name == "ConvGP"
        else (rgpr.gp.SVDKL(networks[0]) if name == "SVDKL" else rgpr.gp.GPDNN(networks[0]))
    )
    epochs = run.profile.gp_epochs
    return model.fit(data.train, epochs=epochs, lr=0.1, batch_size=100, seed=run.seed)
