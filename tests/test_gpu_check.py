"""The GPU check fails unless a notebook really computes on the device."""

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

from tests.gpu.__main__ import main

START = """import torch, types
from rgpr_lab.experiments import devices
run = types.SimpleNamespace(device=devices.choose_device({!r}))
"""
NOTEBOOKS = {
    "there": START.format("auto") + "sum(torch.ones(20).to(run.device))",
    "fallen_back": START.format("cpu") + "sum(torch.ones(20).to(run.device))",
    "idle": START.format("auto") + "sum(torch.ones(20))",
}


@pytest.mark.slow
def test_the_record_names_each_notebook_that_stayed_on_the_cpu(tmp_path):
    paths = [tmp_path / f"{name}.ipynb" for name in NOTEBOOKS]
    for path, code in zip(paths, NOTEBOOKS.values(), strict=True):
        nbformat.write(new_notebook(cells=[new_code_cell(code)]), path)
    record = tmp_path / "record.md"
    assert main([*map(str, paths), "--device", "simulated", "--record", str(record)]) == 1
    title, *_, there, fallen_back, idle = record.read_text().splitlines()
    assert title.startswith("1 of 3 passed on a device simulated on the CPU")
    assert there.endswith("| passed |")
    assert fallen_back.startswith("| fallen_back.ipynb | cpu |")
    assert fallen_back.endswith("| it did not run on simulated |")
    assert "computed nothing there" in idle
