"""A program written against a release keeps working."""

import doctest
import json
from pathlib import Path

import pytest

from tests.released import interface

NEW_DEFAULTS = {"keep": "0.95", "lr": "None"}  # each has its upgrade step in CHANGELOG.md
NEW_IN_PREDICT = {"batch_size": "None"}  # which gives the same numbers
NEW_IN_FIT = {"train": "None", "validation": "None", "likelihood": "'auto'"}
RELEASES = sorted(Path(__file__).parent.glob("*.json"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.stem)
def released(request):
    return json.loads(request.param.read_text(encoding="utf-8"))


def test_every_released_call_still_binds_in_the_same_way(released):
    now = interface.library()
    for name, before in released["library"].items():
        assert name in now
        if before is not None:
            changed = NEW_IN_FIT if name == "rgpr.fit" else NEW_DEFAULTS
            changed = NEW_IN_PREDICT if name.endswith(".predict") else changed
            before = [[key, kind, changed.get(key, default)] for key, kind, default in before]
            positional = [p for p in before if p[1] != "KEYWORD_ONLY"]
            assert now[name][: len(positional)] == positional, name
            assert all(p in now[name] for p in before), name
            assert all(p[2] != "required" for p in now[name] if p not in before), name


def test_every_released_flag_and_notebook_parameter_remains(released):
    for command, flags in released["commands"].items():
        assert set(flags) <= set(interface.commands()[command])
    for notebook, defaults in released["notebooks"].items():
        assert defaults.items() <= interface.notebooks()[notebook].items()


@pytest.mark.parametrize("path", Path(__file__).parent.glob("*.txt"), ids=lambda path: path.stem)
def test_a_released_tutorial_still_prints_what_it_said(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.testfile(str(path), module_relative=False, encoding="utf-8")
    assert (failed, attempted > 10) == (0, True)
