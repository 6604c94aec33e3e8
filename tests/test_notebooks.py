"""The committed notebooks. nbval itself runs from the Makefile."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

from rgpr_lab import results, settings
from rgpr_lab.methods import bases, poster
from rgpr_lab.runner.notebooks.catalogue import notebooks
from tests.reruns import assert_cells_can_be_run_again

NOTEBOOKS = [notebook for name, notebook in notebooks().items() if name != "index"]
SHORT = ["toy_regression"]
SHORT_NAMES = {
    "RGPR": "relu-gp residual",
    "AUROC": "area under the roc curve",
    "NLL": "negative log-likelihood",
    "ECE": "expected calibration error",
    "LLL": "last-layer laplace",
    "KFL": "kronecker-factored laplace",
    "SWAG": "stochastic weight averaging",
    "SVDKL": "stochastic variational deep kernel learning",
    "SVGP": "sparse variational gaussian process",
    "MAP": "maximum a posteriori",
    "BNO": "blight and ott",
    "ELBO": "evidence lower bound",
    "SORF": "structured orthogonal random features",
}


def cells(name, kind):
    return [c for c in nbformat.read(notebooks()[name].path, 4).cells if c.cell_type == kind]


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


def test_nothing_is_recorded_under_a_parameters_old_value(tmp_path):
    variables = notebooks()["toy_regression"].defaults | {"out": str(tmp_path)}
    run = results.Run("toy_regression", **settings.checked("toy_regression", variables))
    variables["variance"] = 7.0
    with pytest.raises(ValueError, match="variance has changed from .* to 7.0.*Run all cells"):
        run.record("an experiment", "LLL", error=1.0)
    run = results.Run("toy_regression", **settings.checked("toy_regression", variables))
    run.record("an experiment", "LLL", error=1.0)
    assert results.parameters(run.results)["variance"] == 7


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
    code = cells(notebook.name, "code")
    (checked,) = (cell for cell in code if "# NBVAL_CHECK_OUTPUT" in cell.source.splitlines())
    assert checked.outputs
    for output in (output for cell in code for output in cell.outputs):
        assert output.output_type != "error"
        assert output.get("name") != "stderr"
        assert not any("widget" in kind for kind in output.get("data", {}))
    assert f"]({notebook.path.name})" in notebooks()["index"].path.read_text(encoding="utf-8")


@pytest.mark.parametrize(("name", "module"), [("far_away", bases), ("cnn_gp_calibration", poster)])
def test_a_notebook_shows_the_code_that_builds_the_methods_elsewhere(name, module):
    (cell,) = (cell for cell in cells(name, "code") if "def build(" in cell.source)
    (shown,) = (each for each in ast.parse(cell.source).body if vars(each).get("name") == "build")
    assert "unfolded" in cell.metadata.tags
    assert ast.unparse(shown.body) == bases.code(module.build)


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda notebook: notebook.name)
def test_a_notebook_spells_out_its_short_names_and_shows_its_models(notebook):
    prose = " ".join(cell.source for cell in cells(notebook.name, "markdown"))
    glossary = cells("index", "markdown")[0].source.partition("## Glossary")[2]
    for short, long in SHORT_NAMES.items():
        assert short in glossary
        assert long in prose.lower() or not re.search(rf"\b{short}\b", prose), short
    code = cells(notebook.name, "code")
    shown = "".join(cell.source for cell in code if "unfolded" in cell.metadata.get("tags", ()))
    assert re.search(r"\b(rgpr|cnngp)\.\w+\(", shown)


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda notebook: notebook.name)
def test_an_open_cell_needs_none_of_the_experiments_plumbing(notebook):
    """A reader who lifts it has only to supply a device, a file name or a figure."""
    code, plumbing = cells(notebook.name, "code"), {"run"}
    for node in ast.walk(ast.parse(code[1].source)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("rgpr_lab"):
            plumbing |= {each.asname or each.name for each in node.names}
    unfolded = [cell for cell in code if "unfolded" in cell.metadata.get("tags", ())]
    assert unfolded
    assert len(plumbing) > 1
    for cell in unfolded:
        source = re.sub(r"run\.(device|path|about)|plots\.(panels|finish)", "given", cell.source)
        used = {node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)}
        assert not used & plumbing


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda notebook: notebook.name)
def test_every_table_says_which_run_it_is_from_and_no_cell_floods_the_page(notebook):
    code = cells(notebook.name, "code")
    assert max(len(cell.outputs) for cell in code) <= 8
    shown = [each for cell in code for each in cell.outputs if each.output_type == "display_data"]
    assert shown
    for output in shown:
        if "image/png" in output.data:
            assert output.metadata["image/png"]["alt"]
        text = output.data.get("text/html", "")
        assert len(re.findall("Recorded cpu run|This quick run", text)) >= text.count("<table")
