"""The notebooks in JupyterLab, in headless Chromium."""

import os
import secrets
import socket
import subprocess
import sys

import nbformat
import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.wait import WebDriverWait

from rgpr_lab.runner.cli import main
from rgpr_lab.runner.notebooks.catalogue import notebooks
from tests.slow.test_browser import SCROLLED, UNFOLD, any_there, find


def wait(browser, condition):
    return WebDriverWait(browser, 180, ignored_exceptions=[Exception]).until(lambda _: condition())


@pytest.fixture
def lab(browser, tmp_path):
    """Opens a copy of a notebook, in a window that is 1280 pixels wide."""
    assert main(["copy", str(tmp_path / "lab")]) == 0
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port, token = probe.getsockname()[1], secrets.token_hex()
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1"]
    command += [f"--port={port}", f"--IdentityProvider.token={token}", "--expose-app-in-browser"]
    command += ["--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    private = {f"JUPYTER_{name}_DIR": str(tmp_path / name) for name in ("CONFIG", "RUNTIME")}
    server = subprocess.Popen(command, cwd=tmp_path / "lab", env=os.environ | private)

    def show(name):
        file = notebooks()[name].path.name
        browser.get(f"http://127.0.0.1:{port}/lab/workspaces/{name}/tree/{file}?token={token}")
        wait(browser, lambda: "Idle" in find(browser, "#jp-main-statusbar")[0].text)
        return tmp_path / "lab" / file

    try:
        browser.set_window_size(1280, 9000)  # JupyterLab draws only the cells in view
        wait(browser, lambda: socket.create_connection(("127.0.0.1", port)).close() is None)
        yield show
    finally:
        server.terminate()
        server.wait(60)


def test_the_sliders_redraw_a_figure_that_is_saved_with_the_notebook(browser, lab):
    def pictures():
        found = find(browser, ".jp-OutputArea:has(.still) img")
        return [image for image in found if image.is_displayed()]

    def figure():
        (image,) = pictures()
        return image.size["height"] and image.screenshot_as_base64

    def saved():
        browser.execute_script("jupyterapp.commands.execute('docmanager:save')")
        (cell,) = (c for c in nbformat.read(path, 4).cells if "sliders.show" in c.source)
        return cell.outputs[-1].data["image/png"].strip()

    def move(slider):
        before = wait(browser, figure)
        handle = find(browser, ".noUi-handle")[slider]
        ActionChains(browser).click(handle).send_keys(Keys.ARROW_RIGHT).perform()
        wait(browser, lambda: figure() not in (before, 0))

    path = lab("toy_classification")
    browser.execute_script("jupyterapp.commands.execute('notebook:run-all-cells')")
    wait(browser, lambda: find(browser, ".widget-slider") and figure())
    assert [label.text for label in find(browser, ".widget-slider label")] == ["zoom", "σ²"]
    first = wait(browser, saved)
    move(0)
    wait(browser, lambda: saved() != first)
    lab("toy_classification")  # the page is loaded again, and the kernel goes on
    move(1)
    assert len(pictures()) == 1

    wait(browser, saved)
    browser.execute_script("jupyterapp.serviceManager.sessions.shutdownAll()")
    wait(browser, lambda: "No Kernel" in find(browser, "#jp-main-statusbar")[0].text)
    lab("toy_classification")  # The sliders have ended with their kernel.
    wait(browser, lambda: find(browser, ".still img")[0].is_displayed())
    assert len(pictures()) == 1
    assert "widget" not in find(browser, ".jp-OutputArea:has(.still)")[0].text


def test_tables_fit_the_column_and_their_prose_is_on_the_left(browser, lab):
    clipped, sides = {}, set()
    for name in notebooks():
        lab(name)
        wait(browser, lambda: find(browser, ".jp-RenderedHTMLCommon table, .jp-RenderedImage"))
        browser.execute_script(UNFOLD)
        clipped[name] = browser.execute_script(SCROLLED, ".jp-RenderedHTMLCommon")
        prose = ".jp-RenderedMarkdown td, .jp-RenderedHTML tbody th"
        sides |= set(any_there(browser, prose, "getComputedStyle(each).textAlign"))
    assert clipped
    assert not {name: found for name, found in clipped.items() if found}
    assert {side.removeprefix("-webkit-") for side in sides} == {"left"}
