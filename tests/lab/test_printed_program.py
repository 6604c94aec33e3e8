"""The program that `your_own_model` prints, run as a user would run it."""

import subprocess
import sys
from pathlib import Path

import nbformat
import numpy as np
import safetensors.torch
import torch
from nbformat.v4 import new_code_cell, new_notebook
from PIL import Image
from torch import nn

import rgpr
from rgpr_lab.networks import architectures, pretrained
from rgpr_lab.runner.cli import main


def test_it_turns_a_photograph_upright_as_a_script_and_in_a_notebook(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    backbone = architectures.lenet(width=4)
    backbone.head = nn.Identity()
    network = nn.Sequential(backbone).eval()
    safetensors.torch.save_model(network, "your_own_network.safetensors")
    model = rgpr.fit(network, validation=torch.rand(80, 1, 28, 28), likelihood=None)
    model.save("your_own_model.safetensors")
    pixels = np.tril(np.full((28, 28), 255, np.uint8))
    exif = Image.Exif()
    exif[0x0112] = 6  # which says to turn it clockwise
    Image.fromarray(pixels).save("upright.png")
    Image.fromarray(np.rot90(pixels)).save("tagged.png", exif=exif)
    Image.fromarray(np.rot90(pixels)).save("sideways.png")
    names = ["upright.png", "tagged.png", "sideways.png"]

    program = pretrained.loading_script(network, 28, (0, 255))
    Path("program.py").write_text(program)
    printed = subprocess.check_output([sys.executable, "program.py", *names], text=True)
    upright, tagged, sideways = (line.split()[1] for line in printed.splitlines()[1:])
    assert upright == tagged != sideways

    cells = [new_code_cell(program), new_code_cell(f"print(predict(*{names}))")]
    nbformat.write(new_notebook(cells=cells), "pasted.ipynb")
    assert main(["run", "pasted.ipynb"]) == 0
    assert nbformat.read("runs/pasted.ipynb", 4).cells[-1].outputs[0].text == printed
