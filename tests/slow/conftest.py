"""Checks that need more than Python and make, or more time: `make test-all` runs them."""

import os
import shutil

import pytest
from selenium import webdriver


@pytest.fixture(scope="session")
def program():
    def program(*names):
        found = next(filter(None, map(shutil.which, names)), None)
        assert found, f"make test-all needs {' or '.join(names)} on the PATH"
        return found

    return program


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
