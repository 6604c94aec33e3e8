"""Every entry of the API reference, and the code in the README and the manual."""

import doctest
import re
from pathlib import Path

import matplotlib.pyplot as plt
import onnxruntime
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import rgpr
from rgpr import metrics
from rgpr_lab.runner.report import reference
from tests import cases, docstrings
from tests.test_module import assert_agrees

ROOT = Path(__file__).parents[1]
ENTRIES = [entry for module in reference.MODULES for entry in docstrings.entries(module)]
CALLABLE = [entry for entry in ENTRIES if entry.name not in reference.MODULES]


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def assert_prints_what_it_says(text, name):
    test = doctest.DocTestParser().get_doctest(text, {}, name, None, None)
    assert doctest.DocTestRunner(verbose=False).run(test).failed == 0


@pytest.mark.parametrize("entry", CALLABLE, ids=lambda entry: entry.name)
def test_a_public_name_explains_its_arguments_and_has_an_example(entry):
    assert entry.explained == entry.parameters
    assert ">>> " in entry.example


def test_the_examples_run_in_the_order_of_their_page():
    assert_prints_what_it_says("\n\n".join(entry.example for entry in ENTRIES), "the reference")


def test_the_tutorial_runs_and_prints_what_it_says():
    assert_prints_what_it_says("\n".join(blocks("docs/tutorial.md", "pycon")), "tutorial")
    assert Path("digits.safetensors").is_file()


def test_the_cnn_gp_example_runs():
    backbone = nn.Sequential(nn.Linear(4, 64), nn.ReLU())
    names = {"backbone": backbone, "width": 64, "classes": 3, "x": cases.data(seed=1)[0]}
    names["train"] = DataLoader(TensorDataset(*cases.data()), batch_size=24, shuffle=True)
    exec(blocks("docs/cnngp.md")[0], names)
    assert metrics.accuracy(names["prediction"].probs, cases.data(seed=1)[1]) > 0.8


def test_the_examples_on_decisions_and_export_run(capsys):
    names = {"rgpr": rgpr, "torch": torch}
    train, validation, test = (cases.data(seed=seed) for seed in range(3))
    names |= {"network": cases.network(), "train": train, "validation": validation, "test": test}
    names |= {"x": test[0], "noise": 9 * torch.randn(50, 4)}
    for code in blocks("docs/decisions.md"):
        exec(code, names)
    assert "AUROC, noise" in capsys.readouterr().out
    session, x = onnxruntime.InferenceSession("model.onnx"), 1.5 * test[0][:20]
    found = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert_agrees(
        dict(zip(names["module"](x), found, strict=True)), names["model"].predict(x), 1e-3
    )


def test_the_example_of_the_papers_method_runs():
    names = {"rgpr": rgpr, "network": cases.network(), "x": 1e12 * cases.data()[0]}
    names |= {"train": cases.data(), "validation": cases.data(seed=1)}
    exec(blocks("docs/api.md")[0], names)
    assert names["prediction"].confidence.max() < 1 / 3 + 1e-3


def test_the_readmes_example_runs():
    names = {"network": cases.network(), "train": cases.data(), "validation": cases.data(seed=1)}
    names["x"] = 1e12 * names["train"][0]
    exec(blocks("README.md")[0], names)
    assert names["prediction"].confidence.max() < 1 / 3 + 1e-3
