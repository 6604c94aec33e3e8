import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from rgpr_lab.experiments import environment

PARAMETERS = """profile = "quick"  # one of quick, cpu
rate = 0.5
fast = True
name = "a"
seed = 0
out = ''
"""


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
