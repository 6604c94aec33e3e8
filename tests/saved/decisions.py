"""Models from `rgpr.fit` with all their decisions, in the subfolder "decisions" since version 3."""

from pathlib import Path

import rgpr
from tests.recorded import calls
from tests.recorded.problems import PROBLEMS

NAMES = [
    *("table", "many classes", "odd class", "class bias", "masked class", "gaps", "wide table"),
    *("regression", "forecaster", "several labels", "no head", "plain tagger", "segmenter"),
    *("gru", "encoder", "two inputs"),
]


def _file(folder, name):
    return Path(folder) / f"{name.replace(' ', '-')}.safetensors"


def write(folder):
    expected = {}
    for name in NAMES:
        model, x = calls.fit(name)
        model.save(_file(folder, name))
        expected[name] = calls.rounded(calls.observed(model, x))
    calls.write(expected, Path(folder) / "expected.json")


def read(folder, name):
    """The saved model of that name, its problem, and its outputs for that."""
    problem = PROBLEMS[name]()
    model = rgpr.load(_file(folder, name), problem.network)
    return model, problem, calls.read(Path(folder) / "expected.json")[name]
