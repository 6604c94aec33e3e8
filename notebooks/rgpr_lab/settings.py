"""The checks on a notebook's parameters, the same on the command line and in Jupyter."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rgpr_lab import profiles
from rgpr_lab.data import datasets
from rgpr_lab.experiments import devices, environment, mistakes, parameters
from rgpr_lab.experiments.checks import count, positive
from rgpr_lab.methods import bases, poster
from rgpr_lab.networks import given

_FOLDERS = ("folder", "outliers", "weights")  # the parameters that name one
_FILES = ("csv", "predict")


def checked(notebook: str, variables: Mapping[str, Any]) -> dict[str, Any]:
    """The values that a running notebook's `variables` give its parameters, if they are valid."""
    mistakes.show_plainly()
    (path,) = environment.NOTEBOOKS.glob(f"[0-9][0-9]_{notebook}.ipynb")
    known = parameters.declared(json.loads(path.read_bytes())["cells"])
    values = {name: parameter.check(variables[name]) for name, parameter in known.items()}
    check(notebook, values, here=True)
    parameters.watch(notebook, variables, known)
    return values


def check(notebook: str, values: Mapping[str, Any], *, here: bool) -> None:
    """Refuse values that do not go together, and if the run is `here`, what this machine lacks."""
    profile, dataset = values.get("profile", "quick"), values.get("dataset", "mnist")
    count("seed", values.get("seed", 0), minimum=0)
    if most_rows := values.get("most_rows", 0):
        count("most_rows, unless it is 0,", most_rows, minimum=1000)
    count("image_size", values.get("image_size", 1))
    for name in ("variance", "zoom"):
        positive(name, values.get(name, 1))
    if notebook == "uci_regression":
        if values["target"] and not values["csv"]:
            raise ValueError("target names a column of your own table: give csv as well.")
        if values["predict"] and not values["csv"]:
            raise ValueError("predict needs a table to learn from: give csv as well.")
        if not values["csv"]:
            datasets.check_table(dataset, profile)
    else:
        datasets.check_images(dataset, profile)
    if notebook == "cnn_gp_calibration":
        poster.recipe(profile, values["architecture"], 0)
    elif notebook in ("far_away", "rotated_mnist", "ood_detection", "differences"):
        if own := values.get("own_network", ""):
            given.check_name(own, here=here)
        architecture, training = (values.get(name, "auto") for name in ("architecture", "training"))
        source = profiles.named(profile, training).classifier(dataset, architecture, own)
        bases.chosen(values.get("methods", "all"), source)
    if here:
        devices.available_device(values.get("device", "auto"))
        for name in (*_FOLDERS, *_FILES):
            if values.get(name) and not Path(values[name]).expanduser().exists():
                raise ValueError(f"{name} is {values[name]!r}, which does not exist.")


def check_files(notebook: str, values: Mapping[str, Any]) -> None:
    """Refuse a mistake in the user's tables, which the notebook would find once it reads them."""
    if notebook == "uci_regression" and values["csv"]:
        paths = [Path(values[name]).expanduser().resolve() for name in _FILES if values[name]]
        files = [(path, path.stat().st_mtime_ns) for path in paths]
        _read_tables(values["target"], values["encoding"], *files)


@functools.cache  # a sweep asks for each of its jobs
def _read_tables(target: str, encoding: str, *files: tuple[Path, int]) -> None:
    from rgpr_lab.data.table.dataset import OwnTable

    table = OwnTable(files[0][0], target, encoding)
    datasets.held_out_sizes(len(table.values), f"usable rows in {table.title}")
    for path, _ in files[1:]:
        table.new_rows(path)
