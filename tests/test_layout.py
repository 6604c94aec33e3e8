"""The shape of the package, as docs/contributing.md describes it."""

import ast
import importlib
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = sorted((ROOT / "rgpr").rglob("*.py"))
LAB = sorted((ROOT / "notebooks" / "rgpr_lab").rglob("*.py"))
# The device tests must tell rgpr that the simulated device lacks float64.
TESTS = [p for p in ROOT.glob("tests/**/*.py") if p.parent.name not in ("internals", "device")]
PUBLIC = ["rgpr", "rgpr.cnngp", "rgpr.gp", "rgpr.kernels", "rgpr.metrics", "rgpr.plots"]
ORDER = """version checks precision torch_settings progress records kernels outputs sums likelihoods
metrics intake decisions formula information about frames prediction collecting
predictor module files model bases
residual extension gaussian_processes gp loading cnngp plots __init__""".split()
HAND_OVER = ("model.py", "rgpr.extension.radial_sums.RadialSums")  # RGPR(base, taps="radial")


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


@pytest.mark.parametrize("part", ORDER)
def test_imports_point_one_way_and_take_no_private_name(part):
    paths = [p for p in SOURCES if p.relative_to(ROOT / "rgpr").parts[0] in (part, f"{part}.py")]
    assert paths
    for path in paths:
        for package, *names in (name.split(".") for name in imports(path)):
            assert package != "rgpr_lab", path
            if package == "rgpr" and (path.name, ".".join([package, *names])) != HAND_OVER:
                assert ORDER.index(names[0] if names else "__init__") <= ORDER.index(part), path
                assert not any(name.startswith("_") for name in names[1:]), path


def test_every_part_has_its_place_in_that_order():
    assert {path.relative_to(ROOT / "rgpr").parts[0].removesuffix(".py") for path in SOURCES} == {
        *ORDER
    }


@pytest.mark.parametrize("paths", [LAB, TESTS], ids=["the lab", "the tests"])
def test_only_public_names_are_imported(paths):
    public = {f"{m}.{name}" for m in PUBLIC for name in importlib.import_module(m).__all__}
    taken = {name for path in paths for name in imports(path) if name.split(".")[0] == "rgpr"}
    assert "rgpr.metrics" in taken
    assert taken <= {*PUBLIC, *public}


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert {".".join(path.parent.relative_to(ROOT).parts) for path in SOURCES} <= set(listed)
    lab = {".".join(path.parent.relative_to(ROOT / "notebooks").parts) for path in LAB}
    assert "rgpr_lab.runner" in lab
    assert lab <= set(listed)
