"""The site, in headless Chromium with no network."""

import ast
import json
import re
import zipfile
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import pytest
from selenium.webdriver import Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from rgpr_lab import claims
from rgpr_lab.claims.verdicts import OURS
from rgpr_lab.runner.notebooks.catalogue import notebooks

pytestmark = pytest.mark.xdist_group("report")  # so that only one process makes it
WIDTHS = pytest.mark.parametrize("width", [1280, 390])  # of a laptop, and of a phone
UNFOLD = "document.querySelectorAll('details').forEach(each => each.open = true)"
OWN_TEXT = "[...each.childNodes].map(node => node.nodeValue).join(' ')"  # without any code
SCROLLED = """return [...document.querySelectorAll(arguments[0])]
    .filter(each => each.clientWidth && each.scrollWidth > each.clientWidth + 1)
    .map(each => each.textContent.trim().slice(0, 60))"""
COLOURS = """const behind = each => getComputedStyle(each).backgroundColor.startsWith('rgba')
        ? behind(each.parentElement) : getComputedStyle(each).backgroundColor;
    return Object.fromEntries([...document.querySelectorAll('article *')]
        .filter(each => each.checkVisibility({visibilityProperty: true}))
        .filter(each => [...each.childNodes].some(node => node.nodeValue?.trim()))
        .map(each => [`${getComputedStyle(each).color} on ${behind(each)}`,
            each.textContent.slice(0, 60)]))"""


def luminance(colour):
    parts = [int(part) / 255 for part in re.findall(r"\d+", colour)[:3]]
    r, g, b = (c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in parts)
    return 0.2126 * r + 0.7152 * g + 0.0722 * b


def find(browser, selector):
    return browser.find_elements(By.CSS_SELECTOR, selector)


def visit(browser, page, width=1280):
    size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    browser.set_network_conditions(offline=True, latency=0, throughput=0)
    browser.get(page.as_uri())


def pages(report):
    """All but the reference's entries, of which a function and a class stand for the others."""
    found = sorted([*report.glob("*.html"), *report.glob("docs/*.html")])
    assert len(found) > len(notebooks())
    return [*found, *(report / "reference" / f"rgpr.{name}.html" for name in ("fit", "RGPR"))]


def in_view(browser, element):
    top = browser.execute_script("return arguments[0].getBoundingClientRect().top", element)
    return element.is_displayed() and 0 <= top < 400


def soon(browser, condition):
    return WebDriverWait(browser, 20).until(lambda _: condition())


def click(browser, element):
    """As a person would, who first scrolls to it."""
    place = {"block": "center", "behavior": "instant"}
    browser.execute_script("arguments[0].scrollIntoView(arguments[1])", element, place)
    element.click()


def any_there(browser, selector, expression):
    script = f"return [...document.querySelectorAll(arguments[0])].map(each => {expression})"
    return browser.execute_script(script, selector)


def every(browser, selector, expression):
    """The same for what the page must have, so that a changed selector cannot pass unnoticed."""
    found = any_there(browser, selector, expression)
    assert found, f"nothing matches {selector}"
    return found


def test_every_page_is_whole_and_has_one_name(browser, report):
    browser.get("about:blank")
    browser.get_log("performance")
    formulas = images = 0
    for page in pages(report):
        visit(browser, page)
        if page.stem == "search":
            continue
        (title,) = every(browser, "article h1", "each.firstChild.textContent")
        assert title in every(browser, ".sidebar-tree a[href='#']", "each.textContent")
        prose = " ".join(every(browser, "article p", OWN_TEXT))
        assert not any(each in prose for each in ("$", "&lt;", "/tmp", "Warning:")), page.name
        assert all(any_there(browser, "article img", "each.naturalWidth && each.alt.length > 20"))
        assert all(any_there(browser, "math", "each.getBoundingClientRect().width"))
        images += len(find(browser, "article img"))
        formulas += len(find(browser, "math"))
        for link in every(browser, "a", "each.href"):
            if link.startswith("file:"):
                assert Path(url2pathname(urlsplit(link).path)).is_file(), (page.name, link)
        if page.parent == report and page.stem in notebooks().keys() - {"index"}:
            downloads = " ".join(every(browser, "a[download]", "each.href"))
            assert all(end in downloads for end in (".zip", "this-run.csv", "published.csv"))
    assert formulas > 50
    assert images > 30
    assert not browser.get_log("browser")
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    requests = [e["params"]["request"]["url"] for e in events if e["method"].endswith("WillBeSent")]
    assert {url.partition(":")[0] for url in requests} - {"chrome", "data"} == {"file"}


@WIDTHS
def test_a_search_for_drift_leads_to_the_recipe(browser, report, width):
    visit(browser, report / "index.html", width)
    (box,) = find(browser, ".sidebar-search")
    if width < 800:
        find(browser, ".nav-overlay-icon")[0].click()
    soon(browser, lambda: box.rect["x"] >= 0)
    box.send_keys("drift", Keys.ENTER)
    click(browser, soon(browser, lambda: find(browser, ".search li a"))[0])
    (recipe,) = soon(browser, lambda: find(browser, "#a-weekly-check-for-drift"))
    soon(browser, lambda: in_view(browser, recipe))
    assert not browser.get_log("browser")


@WIDTHS
def test_table_2_is_two_clicks_from_the_front_page_and_lacks_only_lsun(browser, report, width):
    visit(browser, report / "index.html", width)
    click(browser, *find(browser, "article a[href='paper-items.html']"))
    click(browser, *find(browser, "a[aria-label='The RGPR paper, Table 2']"))
    (caption,) = soon(browser, lambda: find(browser, ":target"))
    assert caption.text == "RGPR paper, Table 2"
    soon(browser, lambda: in_view(browser, caption))
    table = caption.find_element(By.XPATH, "following::table").text
    absent = [line for line in table.splitlines() if "not run" in line]
    assert absent
    assert all("LSUN" in line for line in absent)


def test_each_item_and_each_verdict_leads_to_its_place_also_in_a_fold(browser, report):
    visit(browser, report / "paper-items.html")
    for link in set(every(browser, ".item a", "each.href")):
        browser.get(link)
        soon(browser, lambda: all(every(browser, ":target", "each.checkVisibility()")))


@WIDTHS
def test_only_code_and_tables_may_have_to_be_scrolled(browser, report, width):
    clipped = {}
    for page in pages(report):
        visit(browser, page, width)
        browser.execute_script(UNFOLD)
        clipped[page] = browser.execute_script(SCROLLED, "html, math, .cell_output .output")
        edges = any_there(browser, ".figure img", "each.getBoundingClientRect().right")
        clipped[page] += [edge for edge in edges if edge > width]
    assert not {name: found for name, found in clipped.items() if found}


def test_on_a_phone_a_tap_enlarges_a_figure_and_the_names_of_rows_stay(browser, report):
    visit(browser, report / "far_away.html", 390)
    assert max(every(browser, ".table-wrapper", "(each.scrollLeft = 999, each.scrollLeft)")) > 0
    assert min(every(browser, ".dataframe tbody th", "each.getBoundingClientRect().left")) >= 0
    click(browser, find(browser, ".figure img")[0])
    assert browser.current_url.endswith(".png")


def test_the_counts_agree_and_the_page_of_claims_is_short(browser, report):
    visit(browser, report / "index.html")
    headline = find(browser, ".headline")[0].text
    total, held, differ, unsettled, *scales = map(int, re.findall(r"\d+", headline))
    assert total == held + differ + unsettled == sum(c.source != OURS for c in claims.CLAIMS)
    assert 0 < sum(scales) <= total
    aims = re.search(r"It has met (\d+) and missed (\d+)", find(browser, "article")[0].text)
    visit(browser, report / "all-claims.html")
    verdicts = every(browser, ".claim > summary .verdict", "each.textContent")
    assert len(verdicts) == len(claims.CLAIMS)
    counted = map(verdicts.count, ["met", "missed", "differs"])
    assert [*counted] == [*map(int, aims.groups()), differ]
    assert browser.execute_script("return document.body.scrollHeight") < 8 * 800
    parts = "[each.id, [each.querySelector('.verdict').textContent, !!each.querySelector('td')]]"
    cases = dict(every(browser, ".case", parts))
    assert all(numbers == (verdict != "not run") for verdict, numbers in cases.values())
    absent = [anchor for anchor, (verdict, _) in cases.items() if verdict == "not run"]
    assert absent
    assert all("lsun" in anchor for anchor in absent)


def test_a_notebook_is_saved_and_not_shown(browser, report, tmp_path):
    options = {"behavior": "allow", "downloadPath": str(tmp_path)}
    browser.execute_cdp_cmd("Browser.setDownloadBehavior", options)
    visit(browser, report / "kernel.html")
    browser.execute_script(UNFOLD)
    find(browser, ".downloads a")[0].click()
    soon(browser, lambda: zipfile.is_zipfile(tmp_path / "kernel-notebook.zip"))
    assert zipfile.ZipFile(tmp_path / "kernel-notebook.zip").namelist() == ["01_kernel.ipynb"]


@pytest.mark.parametrize("page", ["reference/rgpr.RGPR.html", "docs/tutorial.html"])
def test_a_copied_example_is_plain_python(browser, report, page):
    visit(browser, report / page)
    copy = "(getSelection().selectAllChildren(each), getSelection().toString())"
    for example in every(browser, ".highlight pre", copy):
        ast.parse(example)


@pytest.mark.parametrize(("scheme", "sign"), [("light", 1), ("dark", -1)])
def test_all_text_stands_out_from_its_background(browser, report, scheme, sign):
    features = [{"name": "prefers-color-scheme", "value": scheme}]
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
    faint = {}
    for page in pages(report):
        visit(browser, page)
        browser.execute_script(UNFOLD)
        (paper,) = every(browser, "body", "getComputedStyle(each).backgroundColor")
        assert sign * (luminance(paper) - 0.5) > 0.4
        for colours, text in browser.execute_script(COLOURS).items():
            darker, lighter = sorted(map(luminance, colours.split(" on ")))
            faint[colours] = (lighter + 0.05) / (darker + 0.05), page.name, text
    assert len(faint) > 10
    assert not {colours: found for colours, found in faint.items() if found[0] < 4.5}  # as in WCAG


def test_the_method_is_open_and_the_plumbing_unfolds_on_a_click(browser, report):
    visit(browser, report / "kernel.html")
    assert "def probit" in find(browser, "article")[0].text
    assert not find(browser, "details.hide pre")[0].is_displayed()
    click(browser, find(browser, "details.hide summary")[0])
    assert "profile" in find(browser, "details.hide pre")[0].text
