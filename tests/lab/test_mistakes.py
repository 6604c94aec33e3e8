"""In Jupyter, what rgpr refuses shows its cause alone."""

import nbformat
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook

CELLS = [
    """from rgpr_lab import settings
from rgpr_lab.data.table.dataset import OwnTable
settings.checked("kernel", dict(profile="quik", seed=0, device="auto", out="runs"))""",
    "OwnTable('absent.csv')",
    "int('my own mistake')",
]


def test_only_the_users_own_code_gets_a_traceback(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    notebook = new_notebook(cells=[*map(new_code_cell, CELLS)])
    NotebookClient(notebook, allow_errors=True, kernel_name="python3").execute()
    nbformat.validate(notebook)
    parameter, file, own = ("\n".join(cell.outputs[-1].traceback) for cell in notebook.cells)
    assert "Did you mean 'quick'" in parameter
    assert "There is no file absent.csv" in file
    assert max(len(text.splitlines()) for text in (parameter, file)) <= 4
    assert "Traceback" in own
