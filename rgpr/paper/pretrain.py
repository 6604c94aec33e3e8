"""Train a profile's networks ahead of the notebooks: `python -m rgpr.paper.pretrain`."""

from __future__ import annotations

import argparse

import torch

from rgpr.experiments import environment
from rgpr.paper.data import datasets
from rgpr.paper.networks import recipes
from rgpr.paper.profiles import PROFILES

_COLOUR = ("cifar10", "svhn", "cifar100")
JOBS = [("mnist", "lenet"), *((d, a) for a in ("resnet18", "densenet121") for d in _COLOUR)]


def main() -> None:
    """Train what is neither committed nor cached, and print each network's accuracy."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", choices=["cpu", "paper"], default="cpu")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    device = environment.choose_device(options.device)
    for dataset, architecture in JOBS:
        data = datasets.images(dataset, options.profile)
        recipe = PROFILES[options.profile].recipe(dataset, architecture)
        network = recipes.trained(recipe, data, device)
        scores = []
        for part, (x, y) in {"validation": data.validation, "test": data.test}.items():
            with torch.no_grad():
                predicted = torch.cat([network(b.to(device)).argmax(1).cpu() for b in x.split(128)])
            scores.append(f"{part} {(predicted == y).double().mean():.2%} of {len(y):,}")
        print(recipe.file_name(data), data.title, recipe.title, *scores, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
