"""The checks that the notebooks would make only once they run, made ahead of a run."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rgpr._core.arguments import count, positive
from rgpr.experiments import environment
from rgpr.paper import profiles
from rgpr.paper.data import datasets
from rgpr.paper.methods import bases, poster

_FOLDERS_AND_FILES = ("csv", "folder", "outliers", "weights")


def check(notebook: str, values: Mapping[str, Any], *, here: bool) -> None:
    """Refuse values that do not go together, and if the run is `here`, what this machine lacks."""
    profile, dataset = values.get("profile", "quick"), values.get("dataset", "mnist")
    count("seed", values.get("seed", 0), minimum=0)
    count("image_size", values.get("image_size", 1))
    for name in ("variance", "zoom"):
        positive(name, values.get(name, 1))
    if notebook == "uci_regression":
        if values["target"] and not values["csv"]:
            raise ValueError("target names a column of your own table: give csv as well.")
        if not values["csv"]:
            datasets.check_table(dataset, profile)
    else:
        datasets.check_images(dataset, profile)
    if notebook == "cnn_gp_calibration":
        poster.recipe(profile, values["architecture"], 0)
    elif notebook in ("far_away", "rotated_mnist", "ood_detection"):
        recipe = profiles.named(profile).recipe(dataset, values.get("architecture", "auto"))
        bases.chosen(values.get("methods", "all"), recipe)
    if here:
        environment.available_device(values.get("device", "auto"))
        for name in _FOLDERS_AND_FILES:
            if values.get(name) and not Path(values[name]).expanduser().exists():
                raise ValueError(f"{name} is {values[name]!r}, which does not exist.")
