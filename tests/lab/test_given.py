"""The researcher's own network, in the notebooks that take one."""

import json

import pytest
import torch

from rgpr_lab import claims, results, settings
from rgpr_lab.data import datasets
from rgpr_lab.networks import given
from rgpr_lab.runner.cli import main
from rgpr_lab.runner.notebooks.catalogue import notebooks
from rgpr_lab.runner.sweeps import grid

MODELS = """
import torch
from torch import nn
from rgpr_lab.data import datasets

class Mine(nn.Module):
    def __init__(self, classes=10):
        super().__init__()
        self.hidden, self.last = nn.Linear(784, 32), nn.Linear(32, classes)

    def forward(self, x):
        return self.last(self.hidden(x.flatten(1) - 0.13).relu())

def load():
    torch.manual_seed(0)
    network, (x, y) = Mine(), datasets.images("mnist", "quick").train
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(40):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(x), y).backward()
        optimizer.step()
    return network

def three_classes():
    return Mine(3)

def weights():
    return Mine().state_dict()
"""


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RGPR_CACHE", str(tmp_path / "cache"))
    (tmp_path / "models.py").write_text(MODELS)
    return tmp_path / "models.py"


@pytest.mark.parametrize(
    ("notebook", "more", "methods"),
    [
        ("far_away", "-p methods LLL,KFL", {"LLL", "KFL"}),
        ("ood_detection", "", {"LLL", "kNN", "rgpr.fit", "ViM"}),
    ],
)
@pytest.mark.slow
def test_it_gets_the_tables_and_no_say_on_the_scoreboard(notebook, more, methods):
    assert main(f"run {notebook} -p own_network models.py:load {more}".split()) == 0
    rows = results.read(f"runs/{notebook}.csv")
    assert set(rows.network) == {"your network, from models.py:load"}
    assert methods <= set(rows.method)
    assert json.loads(rows.parameters[0])["architecture"] == "own"
    assert {judged.verdict for judged in claims.scoreboard([rows])} == {"not run"}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"own_network": "models.py"}, "Name a function"),
        ({"own_network": "absent.py:load"}, "absent.py, which does not exist"),
        ({"own_network": "models.py:load", "architecture": "lenet"}, "give one"),
        ({"own_network": "models.py:load", "methods": "Ensemble"}, "Unknown method"),
        ({"architecture": "resnet20"}, "for dataset cifar10"),
    ],
)
def test_a_wrong_name_is_refused_before_anything_runs(edit, message):
    with pytest.raises(ValueError, match=message):
        settings.checked("far_away", notebooks()["far_away"].defaults | edit)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("models.py:absent", "is no function"),
        ("absent_package:load", "cannot be imported"),
        ("models.py:weights", "returned OrderedDict"),
        ("models.py:three_classes", "gives 3 classes"),
    ],
)
def test_a_wrong_function_is_explained(function, message):
    pair = torch.rand(10, 1, 28, 28), torch.arange(10)
    data = datasets.Splits("mnist", "MNIST", pair, pair, pair)
    with pytest.raises((ValueError, TypeError), match=message):
        given.network(given.Given("own", function), data, torch.device("cpu"))


def test_a_sweep_notices_that_the_file_or_the_weights_have_changed(models):
    def inputs(code, bias):
        models.write_text(code)
        models.with_name("bias.txt").write_text(bias)
        (job,) = grid.jobs(
            [(notebooks()["far_away"], {"own_network": ["models.py:load"]})], here=True
        )
        return job.inputs["own_network"]

    code = """import torch
def load():
    print("loading", end="")
    network = torch.nn.Linear(784, 10)
    network.bias.data[0] = float(open("bias.txt").read())
    return network"""
    first = inputs(code, "0.25")
    assert inputs(code, "0.250") == first
    assert inputs(code, "0.75") != first
    assert inputs(f"{code}  # edited", "0.25") != first
