"""Classifiers that come trained: the public ones, and whatever a researcher's function returns."""

from __future__ import annotations

import hashlib
import pkgutil
import runpy
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

import rgpr
from rgpr_lab.data.datasets import Splits
from rgpr_lab.networks import public, recipes
from rgpr_lab.networks.recipes import Recipe
from rgpr_lab.networks.weights import digest


@dataclass(frozen=True)
class Given:
    """Stands where a `Recipe` would."""

    architecture: str  # one of `public.NAMES`, or "own"
    function: str = ""  # FILE.py:NAME or MODULE:NAME

    @property
    def title(self) -> str:
        """The network's name in tables and figures."""
        own = f"your network, from {Path(self.function).name}"
        return own if self.function else public.title(self.architecture)

    def describe(self, data: Splits) -> str:
        """What decides the network, apart from its weights."""
        path = source_file(self.function)
        return repr(self) + (hashlib.sha256(path.read_bytes()).hexdigest() if path else "")


def source_file(function: str) -> Path | None:
    """The file that holds the function, if it is named by one."""
    place = function.rpartition(":")[0]
    return Path(place).expanduser() if place.endswith(".py") else None


def check_name(function: str, *, here: bool) -> None:
    """Refuse what names no function, without running any of the user's code."""
    place, _, name = function.rpartition(":")
    if not (place and name.isidentifier()):
        raise ValueError(
            f"own_network is {function!r}. Name a function that returns the trained network, "
            "as in models.py:load or package.module:load."
        )
    if here and (path := source_file(function)) and not path.is_file():
        raise ValueError(f"own_network names the file {place}, which does not exist.")


def network(source: Recipe | Given, data: Splits, device: torch.device) -> nn.Module:
    """The trained classifier, on the device."""
    if isinstance(source, Recipe):
        return recipes.trained(source, data, device)
    if not source.function:
        return recipes.placed(public.trained(source.architecture, data.name, device), device)
    found = _called(source.function).to(device).eval()
    shape = tuple(data.train[0].shape[1:])
    classes = rgpr.PointEstimate(found).predict(data.train[0][:2]).probs.shape[1]
    if classes != data.outputs:
        raise ValueError(
            f"{source.function} gives {classes} classes for images of shape {shape}, but "
            f"{data.title} has {data.outputs}. Choose the dataset that it was trained on."
        )
    return found


def _called(function: str) -> nn.Module:
    path, name = source_file(function), function.rpartition(":")[2]
    try:
        make = runpy.run_path(str(path)).get(name) if path else pkgutil.resolve_name(function)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"{function} cannot be imported: {error}") from error
    if not callable(make) or isinstance(make, nn.Module):
        raise ValueError(f"{function} is no function. Define one that returns the network.")
    if not isinstance(found := make(), nn.Module):
        raise TypeError(f"{function} returned {type(found).__name__}, not a torch.nn.Module.")
    return found


if __name__ == "__main__":  # a sweep asks for this, to learn whether the weights have changed
    torch.manual_seed(0)
    print(f"\n{digest(_called(sys.argv[1]).state_dict())[:16]}")
