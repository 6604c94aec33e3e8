"""The oldest versions that pyproject.toml allows really work together."""

import sys
import tomllib

from tests.slow.test_install import ROOT, call, elsewhere  # noqa: F401

SOME = """extension test_torch_settings.py test_module.py files lab runner/test_report.py
runner/test_local_cluster.py intake/test_frozen.py intake/test_measuring.py""".split()


def test_the_tests_and_the_report_pass_with_every_lower_bound(elsewhere):  # noqa: F811
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = [each for name, each in project["optional-dependencies"].items() if name != "dev"]
    wanted = [*project["dependencies"], *(line for each in extras for line in each)]
    oldest = [line.replace(">=", "==") for line in wanted if ">=" in line]
    call(elsewhere, sys.executable, "-m", "venv", "venv")
    call(elsewhere, "venv/bin/pip", "install", "-q", *oldest, "pytest", "hypothesis", "-e", ROOT)
    call(ROOT, elsewhere / "venv/bin/pytest", "-q", *(f"tests/{name}" for name in SOME))
    call(elsewhere, "venv/bin/rgpr", "report")
    assert (elsewhere / "report" / "index.html").is_file()
