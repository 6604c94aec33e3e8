"""How the networks of the CNN+GP poster are put together and trained."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

import rgpr
from rgpr import cnngp, metrics
from rgpr_lab.data.datasets import Splits
from rgpr_lab.experiments.checks import choice
from rgpr_lab.networks import architectures, backbones, training
from rgpr_lab.networks.recipes import Recipe

_HIDDEN_LAYERS = {"deep": 0, "shallow": 1, "alexnet": 2}  # of a dense head
_HEADS = {"CNN+GP (RF)": "RF", "CNN+GP (SORF)": "SORF"}
Assembler = Callable[[nn.Module, int, int], nn.Module]  # from a backbone, its width, the classes
WITH_DROPOUT = ("MC dropout", "CNN+GP (RF)", "CNN+GP (SORF)")
CURVE_ROWS, CURVE_MASKS = 1000, 5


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
    watched: bool = False  # whether it keeps a learning curve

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
        structured = partial(cnngp.SORF, diagonals="dropout", keep=keep)
        kind: Any = learnt if self.head == "RF" else structured
        gp = cnngp.GPHead(size, classes, self.features, depth=self.depth, keep=keep, features=kind)
        return nn.Sequential(cnngp.with_dropout(backbone, keep), gp)

    def loss(self, network: nn.Module, x: Tensor, y: Tensor, rows: int) -> Tensor:
        """−ELBO / n. Without dropout that is the usual loss under the same prior."""
        return -cnngp.elbo(network, x, y, rows) / rows

    def validation_nll(self, network: nn.Module, data: Splits) -> float | None:
        """With dropout on, if the network has any."""
        if not self.watched:
            return None
        return curve_point((rgpr.MCDropout if self.dropout else rgpr.PointEstimate)(network), data)

    def for_method(self, method: str, keep: float = 0.5) -> PosterRecipe:
        """The network that `method` trains or starts from."""
        if method in ("SVDKL", "GPDNN"):  # they train for the other half together with their GP
            return replace(self, epochs=self.epochs // 2)
        if method in WITH_DROPOUT:
            return replace(self, dropout=1 - keep, head=_HEADS.get(method, "dense"))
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


def curve_point(model: rgpr.BaseMethod, data: Splits) -> float:
    """The validation NLL for a learning curve. It is measured in every epoch, so on few images."""
    x, y = (part[:CURVE_ROWS] for part in data.validation)
    return metrics.nll(model.predict(x, samples=CURVE_MASKS).probs, y)
