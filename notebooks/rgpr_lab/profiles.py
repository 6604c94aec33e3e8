"""The three sizes at which every experiment runs."""

from __future__ import annotations

from dataclasses import dataclass, replace

from rgpr_lab.data.datasets import Splits
from rgpr_lab.experiments.checks import choice
from rgpr_lab.networks import public
from rgpr_lab.networks.given import Given
from rgpr_lab.networks.recipes import LeNetRecipe, Recipe

_CPU_EPOCHS = {
    "resnet18": {"cifar10": 20, "svhn": 40, "cifar100": 30},
    "densenet121": {"cifar10": 8, "svhn": 20, "cifar100": 16},
}


@dataclass(frozen=True)
class Profile:
    """How much work an experiment does."""

    name: str
    test_rows: int | None  # on which all methods are compared; None for the whole test set
    rotated_rows: int | None  # the same, for each angle of rotation
    members: int  # networks in an ensemble
    swag_epochs: int
    snapshots_per_epoch: int
    statistics_batches: int | None  # on which SWAG refits BatchNorm
    gp_rows: int | None  # training rows of the variational GPs
    gp_epochs: int
    masks: int  # dropout samples in the poster's experiments
    training: str = "auto"  # or "paper", for the paper's classifiers in any profile

    def classifier(
        self, dataset: str, architecture: str = "auto", own: str = "", seed: int = 0
    ) -> Recipe | Given:
        """Where a notebook's network comes from: the user's function, a download, or a recipe."""
        if own and architecture != "auto":
            raise ValueError("own_network and architecture both choose the network: give one.")
        if architecture in public.NAMES:
            public.check(architecture, dataset)
        if own or architecture in public.NAMES:
            if self.training == "paper":
                raise ValueError("That network comes trained: leave training at auto.")
            return Given("own" if own else architecture, own)
        return self.recipe(dataset, architecture, seed)

    def recipe(self, dataset: str, architecture: str = "auto", seed: int = 0) -> Recipe:
        """How this profile trains a classifier for `dataset`."""
        if self.training == "paper":
            return PROFILES["paper"].recipe(dataset, architecture, seed)
        valid = ["lenet"] if dataset == "mnist" else ["resnet18", "densenet121"]
        choice(f"architecture for {dataset}", architecture, ["auto", *valid])
        architecture = valid[0] if architecture == "auto" else architecture
        if self.name == "quick":
            return LeNetRecipe("lenet", 12, 8, lr=3e-3, batch_size=64, shift=1, seed=seed)
        if architecture == "lenet":
            full: Recipe = LeNetRecipe("lenet", 32, 100, schedule="steps", shift=2, seed=seed)
            small = replace(full, epochs=6)
        else:
            resnet = architecture == "resnet18"
            full = Recipe(architecture, 64 if resnet else 12, 100, "sgd", 0.1, "steps", shift=4)
            full = replace(full, flip=dataset != "svhn", seed=seed)
            epochs = _CPU_EPOCHS[architecture][dataset]
            small = replace(full, width=16 if resnet else 4, epochs=epochs, batch_size=64)
        chosen = full if self.name == "paper" else replace(small, schedule="cosine")
        return replace(chosen, bfloat16=True)


PROFILES = {
    "quick": Profile("quick", 1000, 200, 3, 2, 10, 10, gp_rows=None, gp_epochs=2, masks=10),
    "cpu": Profile("cpu", 2000, 1000, 3, 2, 10, 50, gp_rows=10_000, gp_epochs=3, masks=20),
    "paper": Profile("paper", None, None, 5, 50, 1, None, gp_rows=None, gp_epochs=100, masks=50),
}


def named(profile: str, training: str = "auto") -> Profile:
    """The profile of that name. With `training="paper"`, classifiers and SWAG train in full."""
    found = PROFILES[choice("profile", profile, PROFILES)]
    if choice("training", training, ["auto", "paper"]) == "auto":
        return found
    swag = ("swag_epochs", "snapshots_per_epoch", "statistics_batches")
    return replace(found, training=training, **{n: getattr(PROFILES["paper"], n) for n in swag})


def toy_recipe(data: Splits, seed: int) -> Recipe:
    """Two hidden layers of 20 units, the same in every profile."""
    return Recipe("mlp", width=20, epochs=600 if data.outputs == 1 else 100, lr=1e-2, seed=seed)


def table_recipe(seed: int, rows: int = 0) -> Recipe:
    """One hidden layer of 50 units, in every profile; fewer epochs for more than 10,000 rows."""
    epochs = max(1, 1_000_000 // max(rows, 10_000))
    return Recipe("mlp", width=50, depth=1, epochs=epochs, lr=1e-2, batch_size=64, seed=seed)
