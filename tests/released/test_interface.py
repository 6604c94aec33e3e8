"""A program written against a release keeps working."""

import importlib
import json
from pathlib import Path

import pytest

from rgpr.runner.cli import main
from tests.released import interface

NEW_DEFAULTS = {"keep": "0.95", "lr": "None"}  # each has its upgrade step in CHANGELOG.md
RELEASES = sorted(Path(__file__).parent.glob("*.json"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.stem)
def released(request):
    return json.loads(request.param.read_text(encoding="utf-8"))


def test_every_released_call_still_binds_in_the_same_way(released):
    now = interface.library()
    for name, before in released["library"].items():
        assert name in now
        if before is not None:
            before = [[key, kind, NEW_DEFAULTS.get(key, default)] for key, kind, default in before]
            positional = [p for p in before if p[1] != "KEYWORD_ONLY"]
            assert now[name][: len(positional)] == positional, name
            assert all(p in now[name] for p in before), name
            assert all(p[2] != "required" for p in now[name] if p not in before), name


def test_every_released_module_still_imports_with_the_public_names_that_it_defined(released):
    for module in released["modules"]:
        importlib.import_module(module)
    for name, home in released["homes"].items():
        found = getattr(importlib.import_module(home), name)
        assert found is getattr(importlib.import_module(interface.homes()[name]), name)


def test_every_released_flag_and_notebook_parameter_remains(released):
    for command, flags in released["commands"].items():
        assert set(flags) <= set(interface.commands()[command])
    for notebook, defaults in released["notebooks"].items():
        assert defaults.items() <= interface.notebooks()[notebook].items()


def test_a_copy_of_a_released_notebook_still_runs(tmp_path):
    saved = Path(__file__).parents[1] / "saved" / "v1" / "sweep" / "jobs"
    notebook = min(saved.glob("*/03_toy_regression.ipynb"))
    assert "from rgpr.paper import datasets" in notebook.read_text(encoding="utf-8")
    assert main(["run", str(notebook), "--out", str(tmp_path)]) == 0
