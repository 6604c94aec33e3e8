"""How well `rgpr.fit` is calibrated on corrupted digits, beside temperature scaling.

    python benchmarks/harmless_shifts.py [--seed 0] [--images test]

It trains a LeNet-5 on MNIST, which takes a minute. Five corruptions mostly leave its accuracy
alone, and rotations ruin it. `--images validation` scores the images on which to try out designs.
"""

import argparse
from collections.abc import Callable

import pandas as pd
import torch
from torch import Tensor
from torchvision.transforms.v2 import functional

import rgpr
from rgpr.paper.data import datasets
from rgpr.paper.networks import architectures, recipes

# Each kind of corruption, and its strengths.
SHIFTS: dict[str, tuple[Callable[[Tensor, float], Tensor], list[float]]] = {
    "noise": (lambda x, s: x + s * torch.randn_like(x), [0.05, 0.1, 0.2, 0.3]),
    "grey ground": (lambda x, s: s + (1 - s) * x, [0.05, 0.1, 0.2, 0.3]),
    "dimming": (lambda x, s: s * x, [0.7, 0.5, 0.3]),
    "blur": (lambda x, s: functional.gaussian_blur(x, [9, 9], [s, s]), [0.6, 1.0, 1.5]),
    "dropped pixels": (lambda x, s: x * (torch.rand_like(x) > s), [0.1, 0.2, 0.35, 0.5]),
    "rotation": (functional.rotate, [30, 60, 90]),
}


class LeNet5(recipes.Recipe):
    """The classic network, which has no BatchNorm."""

    def build(self, data: datasets.Splits) -> torch.nn.Module:
        """The untrained network."""
        torch.manual_seed(self.seed)
        return architectures.lenet5()


def main() -> None:
    """Print the accuracy and both ECEs in %, for each corruption and on average."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--images", choices=["validation", "test"], default="test")
    options = parser.parse_args()
    data = datasets.images("mnist", "cpu")
    recipe = LeNet5("lenet", width=5, epochs=4, lr=2e-3, weight_decay=0, seed=options.seed)
    network = recipes.trained(recipe, data, torch.device("cpu"))
    models = {
        "temperature": rgpr.TemperatureScaling(network).fit(data.validation),
        "rgpr.fit": rgpr.fit(network, data.train, data.validation, seed=options.seed),
    }
    (x, y), rows = getattr(data, options.images), {}
    torch.manual_seed(options.seed)
    for kind, (corrupt, strengths) in SHIFTS.items():
        for strength in strengths:
            shifted = corrupt(x, strength).clamp(0, 1)
            probs = {name: model.predict(shifted).probs for name, model in models.items()}
            scores = {name: rgpr.metrics.ece(each, y) for name, each in probs.items()}
            rows[kind, strength] = {
                "accuracy": rgpr.metrics.accuracy(probs["rgpr.fit"], y)
            } | scores
    table = 100 * pd.DataFrame(rows).T
    table["excess"] = table["rgpr.fit"] - table["temperature"]
    harmless = table.drop("rotation", level=0)
    means = {"mean without rotations": harmless.mean(), "rotations": table.loc["rotation"].mean()}
    print(table.round(1), pd.DataFrame(means).T.round(1), sep="\n\n")
    print(f"\nThe largest excess is {harmless['excess'].max():.1f} points.")


if __name__ == "__main__":
    main()
