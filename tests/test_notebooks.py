"""The committed notebooks and the README. nbval itself runs from the Makefile."""

import re
import subprocess
import sys
from pathlib import Path

import nbformat
import onnxruntime
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import rgpr
from rgpr import metrics
from rgpr.paper import settings
from rgpr.runner.notebooks.catalogue import notebooks
from tests import cases
from tests.reruns import assert_cells_can_be_run_again
from tests.test_module import assert_agrees

NOTEBOOKS = [notebook for name, notebook in notebooks().items() if name != "index"]
SHORT = ["kernel", "toy_classification", "toy_regression", "uci_regression"]


@pytest.mark.parametrize("name", SHORT)
def test_every_cell_can_be_run_again(name, tmp_path):
    assert_cells_can_be_run_again(name, tmp_path)


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("toy_classification", {"zoom": -1.0}, "zoom must be a finite, positive"),
        ("toy_regression", {"variance": "1"}, "variance must be a finite number"),
        ("kernel", {"seed": True}, "seed must be a whole number"),
        ("cnn_gp_calibration", {"dataset": "svhn", "profile": "cpu"}, "Unknown dataset 'svhn'"),
        ("far_away", {"methods": ["LLL"]}, "methods must be a text"),
        ("your_own_model", {"folder": Path("absent")}, "does not exist"),
    ],
)
def test_a_parameter_edited_in_jupyter_is_checked(name, edit, message):
    assert f'settings.checked(\\"{name}\\", globals())' in notebooks()[name].path.read_text("utf-8")
    assert settings.checked(name, notebooks()[name].defaults) == notebooks()[name].defaults
    with pytest.raises(ValueError, match=message):
        settings.checked(name, notebooks()[name].defaults | edit)


def test_nbval_fails_on_a_planted_wrong_number(tmp_path):
    text = notebooks()["toy_regression"].path.read_text(encoding="utf-8")
    right, wrong = (
        "auto: the error bar grows like |x|^1.5",
        "auto: the error bar grows like |x|^1.6",
    )
    assert text.count(right) == 1
    (tmp_path / "planted.ipynb").write_text(text.replace(right, wrong), encoding="utf-8")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "--nbval-lax",
        "--nbval-current-env",
        "planted.ipynb",
    ]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1
    assert re.search(r"\b1 failed, \d+ passed", result.stdout)
    assert "Cell outputs differ" in result.stdout


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda notebook: notebook.name)
def test_a_notebook_is_committed_with_clean_outputs_for_nbval_to_compare(notebook):
    cells = [c for c in nbformat.read(notebook.path, 4).cells if c.cell_type == "code"]
    (checked,) = (cell for cell in cells if "# NBVAL_CHECK_OUTPUT" in cell.source.splitlines())
    assert checked.outputs
    for output in (output for cell in cells for output in cell.outputs):
        assert output.output_type != "error"
        assert output.get("name") != "stderr"
        assert not any("widget" in kind for kind in output.get("data", {}))
    assert f"]({notebook.path.name})" in notebooks()["index"].path.read_text(encoding="utf-8")


def test_the_cnn_gp_example_runs():
    page = (Path(__file__).parents[1] / "docs" / "cnngp.md").read_text(encoding="utf-8")
    backbone = nn.Sequential(nn.Linear(4, 64), nn.ReLU())
    names = {"backbone": backbone, "width": 64, "classes": 3, "x": cases.data(seed=1)[0]}
    names["train"] = DataLoader(TensorDataset(*cases.data()), batch_size=24, shuffle=True)
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert metrics.accuracy(names["prediction"].probs, cases.data(seed=1)[1]) > 0.8


def test_the_examples_on_decisions_and_export_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    docs, names = Path(__file__).parents[1] / "docs", {"rgpr": rgpr, "torch": torch}
    train, validation, test = (cases.data(seed=seed) for seed in range(3))
    names |= {"network": cases.network(), "train": train, "validation": validation, "test": test}
    names |= {"x": test[0], "noise": 9 * torch.randn(50, 4)}
    for page, start in [("decisions.md", "model = "), ("api.md", "module = ")]:
        text = (docs / page).read_text(encoding="utf-8")
        exec(re.search(rf"```python\n({start}.*?)```", text, re.DOTALL)[1], names)
    assert "AUROC, noise" in capsys.readouterr().out
    session, x = onnxruntime.InferenceSession("model.onnx"), 1.5 * test[0][:20]
    found = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert_agrees(dict(zip(names["module"](x), found, strict=True)), names["model"].predict(x))


def test_the_readmes_example_runs(tmp_path, monkeypatch):
    readme = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    names = {"network": cases.network(), "train": cases.data(), "validation": cases.data(seed=1)}
    names["x"] = 1e12 * names["train"][0]
    exec(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1], names)
    assert names["prediction"].confidence.max() < 1 / 3 + 1e-3
