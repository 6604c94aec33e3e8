import re
import subprocess
import sys

import nbformat
import pandas as pd
import pytest

from rgpr_lab import results
from rgpr_lab.runner.cli import main
from rgpr_lab.runner.notebooks.catalogue import notebooks


def test_list_shows_every_notebook_with_its_parameters(capsys):
    assert main(["list"]) == 0
    assert re.search(
        r"far_away: .*\n +profile = 'quick' +one of quick, cpu, paper", capsys.readouterr().out
    )
    for name, notebook in notebooks().items():
        assert name == "index" or {"profile", "seed", "device", "out"} <= set(notebook.parameters)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run far-away", "Did you mean 'far_away'"),
        ("run kernel -p sed 1", "Did you mean 'seed'"),
        ("run kernel -p seed 1.5", "seed must be a whole number, not '1.5'"),
        ("run toy_regression -p variance nan", "variance must be a finite number"),
        ("run far_away -p dataset cifar-10", "Did you mean 'cifar10'"),
        ("run far_away -p dataset svhn", "The quick profile has only mnist"),
        ("run far_away -p methods LLL,SWGA", "Did you mean 'SWAG'"),
        ("run ood_detection -p architecture resnet18", "architecture for mnist"),
        ("run uci_regression -p csv absent.csv", "does not exist"),
        ("run kernel -p seed -1", "at least 0"),
        ("report --from absent", "has no runs"),
        ("report --from runs --profile cpu", "runs nothing"),
        ("report --profile qick", "Did you mean 'quick'"),
    ],
)
def test_mistakes_are_refused_before_anything_runs(arguments, message, tmp_path, capsys):
    assert main([*arguments.split(), "--out", str(tmp_path / "out")]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_parameters_arrive_with_their_types_and_paths_are_taken_literally(add, tmp_path):
    add("1_demo", "assert (rate, fast, name, seed) == (0.001, False, '007', 2)")
    arguments = "run demo -p rate 1e-3 -p fast false -p name 007 -p seed 2 --out {x}"
    assert main(arguments.split()) == 0
    assert (tmp_path / "{x}" / "1_demo.ipynb").exists()


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("1 / 0", "ZeroDivisionError: division by zero"),
        ("import sys; sys.exit(0)", "sys.exit"),
        ("import os; os._exit(1)", "Kernel died"),
    ],
)
def test_a_failed_cell_names_the_notebook_and_the_error(code, message, add, capsys):
    add("1_demo", code)
    assert main(["run", "demo"]) == 1
    assert re.search(f"The notebook demo failed.*{message}", capsys.readouterr().err, re.DOTALL)


def test_a_notebook_is_never_overwritten_by_its_run(add, capsys):
    add("1_demo", "pass")
    assert main(["run", "demo", "--out", "notebooks"]) == 2
    assert "overwrite" in capsys.readouterr().err


def test_copies_can_be_edited_and_run_and_are_never_replaced(tmp_path, capsys):
    assert main(["copy", str(tmp_path)]) == main(["copy", str(tmp_path)]) == 0
    assert len(list(tmp_path.glob("*.ipynb"))) == len(notebooks())
    assert (tmp_path / "papers.yaml").exists()
    edited = tmp_path / "00_index.ipynb"
    notebook = nbformat.read(edited, 4)
    notebook.cells.append(nbformat.v4.new_code_cell("print(6 * 7)"))
    nbformat.write(notebook, edited)
    assert main(["copy", str(tmp_path)]) == 2
    assert "differs from the original" in capsys.readouterr().err
    assert main(["run", str(edited), "--out", str(tmp_path / "out")]) == 0
    assert nbformat.read(tmp_path / "out" / edited.name, 4).cells[-1].outputs[0].text == "42\n"


@pytest.mark.slow
def test_one_seed_gives_identical_measurements_under_rgpr_and_plain_papermill(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("RGPR_CACHE", str(tmp_path / "first"))
    assert main(["run", "toy_regression", "-p", "seed", "1", "--out", str(tmp_path / "first")]) == 0
    monkeypatch.setenv("RGPR_CACHE", str(tmp_path / "second"))
    command = [sys.executable, "-m", "papermill", notebooks()["toy_regression"].path, "done.ipynb"]
    subprocess.run([*command, "-p", "seed", "1"], cwd=tmp_path, check=True, capture_output=True)
    first, second = (results.read(tmp_path / f / "toy_regression.csv") for f in ("first", "runs"))
    pd.testing.assert_frame_equal(
        first.drop(columns="time"), second.drop(columns="time"), check_exact=True
    )
