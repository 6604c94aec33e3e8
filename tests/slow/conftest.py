"""Checks that need more than Python and make, or more time: `make test-all` runs them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from selenium import webdriver


@pytest.fixture(scope="session")
def program():
    def program(*names):
        found = next(filter(None, map(shutil.which, names)), None)
        assert found, f"make test-all needs {' or '.join(names)} on the PATH"
        return found

    return program


@pytest.fixture(scope="session")
def new_report():
    def new_report(folder, device=None, **variables):
        """Run every notebook, with `folder / "cache"` as the cache."""
        device, out = device or os.environ.get("RGPR_DEVICE", "cpu"), folder / "report"
        command = [Path(sys.executable).with_name("rgpr"), "report", "--device", device]
        variables |= {"RGPR_CACHE": str(folder / "cache")}
        subprocess.run([*command, "--out", out], env=os.environ | variables, check=True)
        return out

    return new_report


@pytest.fixture(scope="session")
def report(new_report, tmp_path_factory):
    """A new report, or the one that RGPR_REPORT names, with its folder `cache` beside it."""
    if given := os.environ.get("RGPR_REPORT"):
        return Path(given).resolve()
    return new_report(tmp_path_factory.mktemp("first"))


@pytest.fixture
def browser(program, tmp_path):
    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium", "chromium-browser", "google-chrome")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync window-size=1400,1000"
    for flag in flags.split() + ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    options.add_argument(f"--user-data-dir={tmp_path / 'browser'}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver"))) as driver:
        yield driver
