import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from rgpr_lab.experiments import environment
from rgpr_lab.runner.report import reference

PARAMETERS = """profile = "quick"  # one of quick, cpu
rate = 0.5
fast = True
name = "a"
seed = 0
out = ''
"""


@pytest.fixture(autouse=True)
def _small_site(request, tmp_path, monkeypatch):
    """The manual and the reference take most of a site's time, so only one test builds them."""
    if "whole_site" not in request.node.name:
        monkeypatch.setattr(environment, "MANUAL", tmp_path / "no manual")
        monkeypatch.setattr(reference, "MODULES", ())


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
        path = f"notebooks/{file}.ipynb"
        nbformat.write(new_notebook(cells=cells, metadata={"kernelspec": kernel}), path)
        return path

    return add
