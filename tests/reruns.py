"""Running a notebook's cells a second time, as people do in Jupyter."""

import nbformat
import pandas as pd
from nbclient import NotebookClient

from rgpr_lab import results
from rgpr_lab.runner.notebooks.catalogue import notebooks

TIMINGS = ("ratio", "time", "memory", "extra MB", "times as fast")


def assert_cells_can_be_run_again(name, folder):
    """After a whole run, run every cell below the setup again, last first, and compare."""
    notebook = nbformat.read(notebooks()[name].path, 4)
    cells = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    again = [*cells, "run.path.rename('first.csv')", *reversed(cells[2:])]
    notebook.cells = list(map(nbformat.v4.new_code_cell, again))
    NotebookClient(notebook, resources={"metadata": {"path": folder}}).execute()
    first, second = (
        rows.assign(value=rows.value.mask(rows.metric.isin(TIMINGS))).drop(columns="time")
        for rows in map(results.read, [folder / "first.csv", folder / "runs" / f"{name}.csv"])
    )
    assert first.value.notna().any()
    pd.testing.assert_frame_equal(second, first)
