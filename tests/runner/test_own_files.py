"""No command replaces a file that rgpr did not write."""

import json
import shutil
from pathlib import Path

import filelock
import nbformat
import pytest

from rgpr_lab import results
from rgpr_lab.runner.cli import main

SAVED = Path(__file__).parents[1] / "saved" / "v1"
TOUCH = "open('ran', 'w').close()"


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("run demo", "1_demo.ipynb"),
        ("run demo", "demo.csv"),
        ("report", "1_demo.ipynb"),
        ("report", "index.html"),
        ("report", "demo.html"),
        (f"report --from {SAVED / 'sweep'}", "results.csv"),
        (f"report --from {SAVED / 'sweep'}", "summary.html"),
    ],
)
def test_a_foreign_file_is_refused_before_anything_runs(command, name, add, capsys):
    add("0_first", TOUCH)
    source = add("1_demo", TOUCH)
    Path("out").mkdir()
    mine = Path(source).read_text() if name.endswith("ipynb") else "<!doctype html>\nmine,1\n"
    Path("out", name).write_text(mine)
    assert main([*command.split(), "--out", "out"]) == 2
    assert f"{name} would be overwritten" in capsys.readouterr().err
    assert [path.read_text() for path in Path("out").iterdir()] == [mine]
    assert not Path("ran").exists()


@pytest.mark.slow
def test_rgprs_own_files_are_replaced_until_they_are_edited(add, capsys):
    add("1_demo", "pass")
    for command in ["report", "report", f"report --from {SAVED / 'sweep'}"] + ["run demo"] * 2:
        assert main([*command.split(), "--out", "out"]) == 0
    assert main(["report", "--from", str(SAVED / "sweep"), "--out", "out"]) == 0
    executed = nbformat.read("out/1_demo.ipynb", 4)
    executed.cells[0].source += " My notes."
    nbformat.write(executed, "out/1_demo.ipynb")
    assert main("run demo --out out".split()) == 2
    assert "edited since" in capsys.readouterr().err


def test_an_input_is_kept_even_if_rgpr_wrote_it(add, capsys):
    add("1_demo", "pass")
    shutil.copy(SAVED / "results.csv", "demo.csv")
    assert main("run demo -p name demo.csv --out .".split()) == 2
    assert "is an input of this run" in capsys.readouterr().err
    assert main("run demo --out .".split()) == 0


def test_a_notebook_run_in_jupyter_keeps_a_foreign_file_too(tmp_path):
    (tmp_path / "demo.csv").write_text("a,b\n1,2\n")
    with pytest.raises(FileExistsError, match="demo.csv would be overwritten"):
        results.Run("demo", str(tmp_path), profile="quick", device="cpu", seed=0)


def test_a_notebook_needs_no_language(add):
    path = Path(add("1_demo", "assert seed == 1"))
    notebook = json.loads(path.read_text())
    del notebook["metadata"]["kernelspec"]["language"]
    path.write_text(json.dumps(notebook))
    assert main("run demo -p seed 1".split()) == 0


MEASURE = """
import pathlib
pathlib.Path(out, "demo.csv").write_text(f"format_version,notebook,seed\\n1,demo,{seed}")
"""


def test_a_second_run_keeps_the_first_and_waits_for_no_other(add, capsys):
    add("1_demo", MEASURE)
    for seed in range(3):
        assert main(f"run demo -p seed {seed}".split()) == 0
    folders = ["runs/superseded/demo-1", "runs/superseded/demo-2", "runs"]
    assert [Path(each, "demo.csv").read_text()[-1] for each in folders] == ["0", "1", "2"]
    assert all(Path(each, "1_demo.ipynb").exists() for each in folders)
    with filelock.FileLock("runs/.demo.lock"):
        assert main(["run", "demo"]) == 2
    assert "Another run of demo is writing" in capsys.readouterr().err


def test_a_second_run_in_jupyter_keeps_the_first_too(tmp_path):
    for seed in range(2):
        run = results.Run("demo", str(tmp_path), profile="quick", device="cpu", seed=seed)
        run.record("test", "method", score=seed)
    assert results.read(tmp_path / "superseded/demo-1/demo.csv").value.tolist() == [0]


def test_each_parameters_cell_gets_its_values(add):
    path = add("1_demo", "twice = 2 * seed")
    notebook = nbformat.read(path, 4)
    second = nbformat.v4.new_code_cell("width = 8", metadata={"tags": ["parameters"]})
    notebook.cells += [second, nbformat.v4.new_code_cell("assert (twice, width) == (2, 32)")]
    nbformat.write(notebook, path)
    assert main("run demo -p seed 1 -p width 32".split()) == 0


def test_an_earlier_runs_predictions_move_with_it_and_jupyter_says_so(tmp_path, capsys):
    def start():
        return results.Run("uci_regression", str(tmp_path), profile="quick", device="cpu", seed=0)

    predictions = tmp_path / "predictions.csv"
    start().record("test", "method", score=1)
    predictions.write_text("row,prediction,lower_95,upper_95,note\n")
    start()
    earlier = tmp_path / "superseded" / "uci_regression-1"
    assert f"earlier run of uci_regression is now in {earlier}" in capsys.readouterr().err
    assert {path.name for path in earlier.iterdir()} == {"uci_regression.csv", "predictions.csv"}
    predictions.write_text("my own\n")
    start()
    assert predictions.read_text() == "my own\n"
