"""From a grid of parameter values, in flags or in a YAML file, to checked jobs."""

from __future__ import annotations

import functools
import hashlib
import itertools
import json
import math
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from rgpr_lab.data import folders
from rgpr_lab.experiments.checks import choice
from rgpr_lab.networks import given
from rgpr_lab.runner.notebooks import catalogue, paths
from rgpr_lab.runner.notebooks.catalogue import Notebook

MARKER = "sweep.json"  # the file that makes a folder a sweep's
LIMIT = 1000  # jobs in one sweep
Grid = Mapping[str, Sequence[str]]  # the values of each parameter, as typed


@dataclass(frozen=True)
class Job:
    """One run of a notebook. `given` holds the parameters that differ from its defaults."""

    notebook: Notebook
    given: dict[str, Any]
    inputs: dict[str, str] = field(default_factory=dict)  # by parameter: a hash of what it names

    @property
    def key(self) -> str:
        """Its folder's name. It holds no value, and stays if the notebook gains parameters."""
        digest = hashlib.sha256(json.dumps(self.given, sort_keys=True).encode()).hexdigest()
        return f"{self.notebook.name}-{digest[:12]}"

    def __str__(self) -> str:
        """Such as "far_away seed=1"."""
        return f"{self.notebook.name} {describe(self.given)}".strip()


def describe(given: Mapping[str, Any]) -> str:
    """Such as "dataset=svhn seed=1"."""
    return " ".join(f"{name}={value}" for name, value in given.items())


def from_flags(lists: Sequence[str], fixed: Iterable[Sequence[str]]) -> Grid:
    """The grid of `--grid NAME=A,B` and `-p NAME VALUE`."""
    pairs = [(name, [value]) for name, value in fixed]
    for text in lists:
        name, equals, values = text.partition("=")
        if not equals or not all(value.strip() for value in values.split(",")):
            raise ValueError(f"--grid takes NAME=VALUE,VALUE, as in seed=0,1,2, not {text!r}.")
        pairs.append((name.strip(), [value.strip() for value in values.split(",")]))
    return _once(pairs)


def from_file(path: Path) -> list[tuple[Notebook, Grid]]:
    """The entries of a YAML file. A notebook's path is taken relative to that file."""
    try:
        entries = yaml.load(path.read_bytes(), _TextLoader)
        entries = entries if isinstance(entries, list) else [entries]
        return [_entry(entry, path.parent) for entry in entries or [None]]
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not a grid file: {error}") from error


def jobs(entries: Sequence[tuple[Notebook, Grid]], *, here: bool) -> list[Job]:
    """Every combination, once, after checking them all. `here`: they run on this machine."""
    size = sum(math.prod(map(len, grid.values())) for _, grid in entries)
    if size > LIMIT:
        raise ValueError(f"The grid has {size:,} jobs, and the limit is {LIMIT:,}: split it up.")
    found: dict[str, Job] = {}
    digest, weights = functools.cache(_digest), functools.cache(_weights)
    for notebook, grid in entries:
        if "out" in grid:
            raise ValueError("A sweep sets each job's out by itself: name its folder with --out.")
        if any(other.name == notebook.name and other != notebook for other, _ in entries):
            raise ValueError(f"Two different notebooks are called {notebook.name}: rename one.")
        for texts in itertools.product(*grid.values()):
            typed = dict(zip(grid, texts, strict=True))
            try:
                values = notebook.parse(typed, here=here)
            except ValueError as error:
                raise ValueError(f"{Job(notebook, typed)}: {error}") from error
            inputs = {name: digest(path) for name, path in paths.named(notebook, values).items()}
            function = paths.located(notebook, notebook.changed(values)).get("own_network")
            if here and (function := function or notebook.defaults.get("own_network")):
                own = weights(function, paths.working_folder(notebook))
                inputs["own_network"] = inputs.get("own_network", "") + own
            job = Job(notebook, notebook.changed(values), inputs)
            found.setdefault(job.key, job)
    return list(found.values())


def _digest(path: Path) -> str:
    """Of a file, or of the names and contents of a folder's files, without any sweep's own."""
    if path.is_file():
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()[:16]
    return folders.digest(path, folders.walk(path, lambda each: (each / MARKER).exists()))


def _weights(function: str, folder: Path) -> str:
    """A hash of the network that a function returns; empty if it fails, which its jobs will show.

    The user's code runs in a process of its own, and in the same folder as it will in a job.
    """
    command = [sys.executable, "-m", given.__name__, function]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    return "" if done.returncode else done.stdout.split()[-1]


class _TextLoader(yaml.BaseLoader):
    """Leaves every value as text, so that 1e-3, 007 and no mean what they mean in a flag."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        return _once([(str(name), value) for name, value in self.construct_pairs(node, deep)])


def _entry(entry: Any, folder: Path) -> tuple[Notebook, Grid]:
    if not isinstance(entry, dict) or not isinstance(entry.get("notebook"), str):
        raise ValueError("each entry needs 'notebook: NAME', and may have a 'grid:' below it.")
    for key in entry:
        choice("key", key, ("notebook", "grid"))
    grid = entry.get("grid") or {}
    if not isinstance(grid, dict):
        raise ValueError("'grid:' takes lines such as 'seed: [0, 1, 2]'.")
    grid = {name: values if isinstance(values, list) else [values] for name, values in grid.items()}
    for name, values in grid.items():
        if not values or not all(isinstance(value, str) for value in values):
            raise ValueError(f"{name} needs one value, or a list of at least one.")
    return catalogue.find(entry["notebook"], folder), grid


def _once(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    names = [name for name, _ in pairs]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"{name} is given twice: put all its values in one list.")
    return dict(pairs)
