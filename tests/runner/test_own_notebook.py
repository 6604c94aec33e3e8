"""A user's own notebook runs as it does in Jupyter."""

import json
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

from rgpr_lab.runner.cli import main

DECLARATIONS = """%config InlineBackend.figure_format = "png"
from pathlib import Path
query = "year=2020 #new"  # with a sign of each kind
width, height = 8, 4
area = width * height
shuffle = width >= height
title = (
    "A title that is "
    "too long for one line"
)
rate: float = 1
options = dict(
    depth=3
)
place = Path("here")
if width > 4:
    sizes = [1, 2]
def helper():
    hidden = 1
"""


def write(path, declarations, code):
    Path(path).parent.mkdir(exist_ok=True)
    cells = [new_code_cell(declarations, metadata={"tags": ["parameters"]}), new_code_cell(code)]
    nbformat.write(new_notebook(cells=cells), path)


def printed(path):
    return json.loads(nbformat.read(path, 4).cells[-1].outputs[0].text)


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    (tmp_path / "caller").mkdir()
    monkeypatch.chdir(tmp_path / "caller")


def test_any_name_that_the_cell_assigns_is_set_in_its_type_and_others_follow(capsys):
    values = "query, width, height, area, shuffle, title, repr(rate), place.name, sizes"
    write("own.ipynb", DECLARATIONS, f"import json; print(json.dumps([{values}]))")
    given = {"query": "a=b #c", "height": "6", "shuffle": "false", "title": "007", "rate": "2"}
    given |= {"place": "there/12", "sizes": "[3, 4]"}
    assert main(["run", "own.ipynb", *(w for pair in given.items() for w in ("-p", *pair))]) == 0
    assert printed("runs/own.ipynb") == ["a=b #c", 8, 6, 48, False, "007", "2.0", "12", [3, 4]]
    for name in ("depth", "hidden"):
        assert main(["run", "own.ipynb", "-p", name, "5"]) == 2
        assert f"Unknown parameter of own {name!r}" in capsys.readouterr().err


def test_a_cell_that_is_no_python_is_refused_with_its_line(capsys):
    write("own.ipynb", "a = 1\nb = (", "pass")
    assert main(["run", "own.ipynb"]) == 2
    assert "line 2 of its parameters cell" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["run", "sweep"])
def test_files_beside_it_are_found_and_typed_paths_mean_the_callers_folder(command):
    code = """import json, pathlib, doubling
numbers = [int(pathlib.Path(each).read_text()) for each in (constant, extra)]
pathlib.Path(log).write_text("done")
print(json.dumps([doubling.twice(numbers[0]) + numbers[1], split]))"""
    write("../project/own.ipynb", "constant = 'c.txt'\nextra = log = ''\nsplit = 'test'", code)
    Path("../project/doubling.py").write_text("def twice(x):\n    return 2 * x\n")
    Path("../project/c.txt").write_text("20")
    Path("extra.txt").write_text("2")
    Path("train").mkdir()  # which has the name of a value by chance
    flags = "-p extra extra.txt -p log ./log.txt -p split train --out results"
    assert main(f"{command} ../project/own.ipynb {flags}".split()) == 0
    (executed,) = Path("results").rglob("own.ipynb")
    assert printed(executed) == [42, "train"]
    assert Path("log.txt").exists()
    assert not Path("../project/results").exists()


def test_each_warning_reaches_the_terminal_once_and_nothing_else_does(capsys):
    code = """import sys, warnings
print("chatter", file=sys.stderr)
warnings.warn("Row 7 was " + "dropped.")
warnings.warn("Row 7 was " + "dropped.")
import rgpr_lab.display.page  # which shortens their form
warnings.warn("So was row 8.")"""
    write("own.ipynb", "", code)
    assert main(["run", "own.ipynb"]) == 0
    shown = capsys.readouterr().err.splitlines()
    assert shown == ["rgpr: warning: Row 7 was dropped.", "rgpr: warning: So was row 8."]


def test_a_sweep_runs_again_once_a_file_in_a_named_folder_has_changed(capsys):
    write("own.ipynb", "checkpoint = ''", "pass")
    Path("weights.txt").write_text("0.25")
    command = "sweep own.ipynb -p checkpoint . --workers 1 --out sweep".split()
    assert main(command) == 0
    for content, expected in {"0.25": "0 to run", "0.75": "1 to run"}.items():
        Path("weights.txt").write_text(content)
        capsys.readouterr()
        assert main([*command, "--dry-run"]) == 0
        assert capsys.readouterr().out.startswith(expected)
