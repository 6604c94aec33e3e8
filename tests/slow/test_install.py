"""Installing the package elsewhere, in each of the ways that the README gives."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def elsewhere(tmp_path):
    """An empty folder, removed afterwards because an environment takes gigabytes."""
    (tmp_path / "elsewhere").mkdir()
    yield tmp_path / "elsewhere"
    shutil.rmtree(tmp_path / "elsewhere")


def call(folder, *command):
    ours = ("PYTHONPATH", "RGPR_DATA", "VIRTUAL_ENV")
    environment = {name: value for name, value in os.environ.items() if name not in ours}
    subprocess.run(command, cwd=folder, env=environment, check=True)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_writes_the_report_with_the_recorded_runs(source, elsewhere, program):
    address = f"git+{ROOT.as_uri().replace('://', '://localhost')}"  # what is committed
    if source == "wheel":
        call(elsewhere, sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", ROOT)
        (wheel,) = elsewhere.glob("*.whl")
        assert not any(name.endswith(".safetensors") for name in zipfile.ZipFile(wheel).namelist())
        address = wheel.as_uri()
    else:
        program("git")
    call(elsewhere, sys.executable, "-m", "venv", "venv")
    call(elsewhere, "venv/bin/pip", "install", "--quiet", f"rgpr[notebooks] @ {address}")
    call(elsewhere, "venv/bin/rgpr", "run", "speed" if source == "wheel" else "transformers")
    call(elsewhere, "venv/bin/rgpr", "report", "--from", "runs")
    front, claims = (elsewhere / "report" / name for name in ("index.html", "all-claims.html"))
    assert "Recorded cpu run: MNIST" in claims.read_text(encoding="utf-8")
    assert 'src="figures/' in front.read_text(encoding="utf-8")
    assert (elsewhere / "report" / "docs" / "tutorial.html").is_file()
    call(elsewhere, "venv/bin/rgpr", "copy", "mine")
    call(elsewhere, "venv/bin/rgpr", "sweep", "mine/03_toy_regression.ipynb", "--out", "sweep")


def test_the_conda_environment_solves_and_runs_a_notebook(elsewhere, program):
    conda, prefix = program("micromamba", "mamba", "conda"), elsewhere / "env"
    call(
        elsewhere, conda, "env", "create", "-q", "-y", "-p", prefix, "-f", ROOT / "environment.yml"
    )
    call(elsewhere, conda, "run", "-p", prefix, "pip", "install", "--quiet", "--no-deps", ROOT)
    call(elsewhere, conda, "run", "-p", prefix, "rgpr", "run", "toy_regression")
    assert (elsewhere / "runs" / "toy_regression.csv").exists()
