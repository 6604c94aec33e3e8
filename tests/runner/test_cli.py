import re
import subprocess
import sys

import nbformat
import pandas as pd
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from rgpr.paper import environment, results
from rgpr.runner.catalogue import notebooks
from rgpr.runner.cli import main

PARAMETERS = 'profile = "quick"  # one of quick, cpu\nrate = 0.5\nfast = True\nname = "a"\nseed = 0'


@pytest.fixture
def add(tmp_path, monkeypatch):
    """Replaces the project's notebooks with those that the test adds."""
    monkeypatch.setattr(environment, "NOTEBOOKS", tmp_path / "notebooks")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notebooks").mkdir()

    def add(file, code, text=""):
        cells = [
            new_markdown_cell(f"# A <title>\n{text}"),
            new_code_cell(PARAMETERS, metadata={"tags": ["parameters"]}),
            new_code_cell(code),
        ]
        kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
        nbformat.write(
            new_notebook(cells=cells, metadata={"kernelspec": kernel}), f"notebooks/{file}.ipynb"
        )

    return add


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


def test_the_report_is_linked_offline_and_goes_on_after_a_failure(add, tmp_path, capsys):
    add("0_index", "print(profile * 2)", "See [it](2_last.ipynb), $a_1 * b_1$ and `$HOME/$x`.")
    add("1_broken", "raise ValueError('planted')")
    add("2_last", "pass")
    assert main(["report", "--profile", "cpu"]) == 1
    assert "Failed: broken" in capsys.readouterr().err
    pages = {path.stem: path.read_text() for path in (tmp_path / "report").glob("*.html")}
    assert set(pages) == {"index", "broken", "last"}
    for expected in (
        "cpucpu",
        '<a href="last.html">it</a>',
        "<msub>",
        "$HOME/$x",
        "A &lt;title&gt; ·",
    ):
        assert expected in pages["index"]
    assert "planted" in pages["broken"]
    assert not re.search(r"<script|(src|href)=\"(https?:)?//", "".join(pages.values()))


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
