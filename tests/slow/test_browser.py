"""The report and JupyterLab's sliders, in headless Chromium."""

import json
import os
import secrets
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from rgpr.runner.cli import main
from rgpr.runner.notebooks.catalogue import notebooks


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """A new report, or the one that RGPR_REPORT names."""
    if given := os.environ.get("RGPR_REPORT"):
        return Path(given).resolve()
    folder = tmp_path_factory.mktemp("report")
    assert main(["report", "--out", str(folder)]) == 0
    return folder


def find(browser, selector):
    return browser.find_elements(By.CSS_SELECTOR, selector)


def test_every_page_is_reached_by_next_and_is_whole_without_a_network(browser, report):
    browser.get("about:blank")
    browser.get_log("performance")
    browser.get((report / "index.html").as_uri())
    seen, formulas = 1, 0
    while following := find(browser, "a[rel=next]"):
        following[0].click()
        seen, text = seen + 1, find(browser, "main")[0].text
        assert len(find(browser, "h1")) == len(find(browser, "nav [aria-current]")) == 1
        assert "$" not in text
        assert "FORMULA" not in text
        assert all(image.get_property("naturalWidth") for image in find(browser, "img"))
        assert all(formula.size["width"] for formula in find(browser, "math"))
        formulas += len(find(browser, "math"))
        for link in find(browser, "main a"):
            assert (report / link.get_dom_attribute("href")).is_file()
        for width in (420, 1400):
            browser.set_window_size(width, 1000)
            assert browser.execute_script("return document.body.scrollWidth <= innerWidth")
    assert seen == 1 + len(notebooks())
    assert formulas > 50
    assert not browser.get_log("browser")
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    requests = [e["params"]["request"]["url"] for e in events if e["method"].endswith("WillBeSent")]
    assert {url.partition(":")[0] for url in requests} - {"chrome"} == {"file", "data"}


def test_code_unfolds_on_a_click(browser, report):
    browser.get((report / "kernel.html").as_uri())
    assert not find(browser, "details pre")[0].is_displayed()
    find(browser, "summary")[0].click()
    assert "profile" in find(browser, "details pre")[0].text


def test_the_scoreboard_lacks_only_lsun_and_the_paper_panels(browser, report):
    browser.get((report / "index.html").as_uri())
    absent = [claim.text for claim in find(browser, "tbody:has(.not-run) th a")]
    assert absent == ["Tables 2, 6 and 7, LSUN", "Fig. 1"]
    assert len(find(browser, "td .not-run")) == 6 + 2


def test_the_sliders_redraw_the_figure_in_jupyterlab(browser, tmp_path):
    assert main(["copy", str(tmp_path / "lab")]) == 0
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port, token = probe.getsockname()[1], secrets.token_hex()
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1"]
    command += [f"--port={port}", f"--IdentityProvider.token={token}", "--expose-app-in-browser"]
    command += ["--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    private = {f"JUPYTER_{name}_DIR": str(tmp_path / name) for name in ("CONFIG", "RUNTIME")}
    lab = subprocess.Popen(command, cwd=tmp_path / "lab", env=os.environ | private)
    wait = WebDriverWait(browser, 180, ignored_exceptions=[Exception]).until

    def figure():
        selector = ".jupyter-widgets .jp-OutputArea img"
        return next((image.get_dom_attribute("src") for image in find(browser, selector)), None)

    try:
        browser.set_window_size(1400, 6000)  # JupyterLab draws only the cells in view
        wait(lambda _: socket.create_connection(("127.0.0.1", port)).close() is None)
        browser.get(f"http://127.0.0.1:{port}/lab/tree/02_toy_classification.ipynb?token={token}")
        wait(lambda _: "Idle" in find(browser, "#jp-main-statusbar")[0].text)
        browser.execute_script("jupyterapp.commands.execute('notebook:run-all-cells')")
        before = wait(lambda _: figure())
        assert [label.text for label in find(browser, ".widget-slider label")] == ["zoom", "σ²"]
        for handle in find(browser, ".noUi-handle"):
            ActionChains(browser).click(handle).send_keys(Keys.ARROW_RIGHT).perform()
            before = wait(lambda _, before=before: figure() != before and figure())
    finally:
        lab.terminate()
        lab.wait(60)
