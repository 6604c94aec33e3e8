"""Train a profile's networks ahead of the notebooks: `rgpr pretrain`."""

from __future__ import annotations

import torch

from rgpr_lab.data import datasets
from rgpr_lab.experiments import devices
from rgpr_lab.networks import recipes
from rgpr_lab.profiles import PROFILES

_COLOUR = ("cifar10", "svhn", "cifar100")
JOBS = [("mnist", "lenet"), *((d, a) for a in ("resnet18", "densenet121") for d in _COLOUR)]


def pretrain(profile: str, device_name: str) -> None:
    """Train what is neither committed nor cached, and print each network's accuracy."""
    device = devices.choose_device(device_name)
    for dataset, architecture in JOBS:
        data = datasets.images(dataset, profile)
        recipe = PROFILES[profile].recipe(dataset, architecture)
        network = recipes.trained(recipe, data, device)
        scores = []
        for part, (x, y) in {"validation": data.validation, "test": data.test}.items():
            with torch.no_grad():
                predicted = torch.cat([network(b.to(device)).argmax(1).cpu() for b in x.split(128)])
            scores.append(f"{part} {(predicted == y).double().mean():.2%} of {len(y):,}")
        print(recipe.file_name(data), data.title, recipe.title, *scores, sep=" | ", flush=True)
