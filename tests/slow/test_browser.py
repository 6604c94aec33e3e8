"""The report, in headless Chromium."""

import ast
import json
import re
import zipfile
from urllib.parse import unquote

import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from rgpr_lab import claims
from rgpr_lab.claims.verdicts import OURS
from rgpr_lab.runner.notebooks.catalogue import notebooks
from rgpr_lab.runner.report import guide

pytestmark = pytest.mark.xdist_group("report")  # so that only one process makes it
PAGES = ["index", "guide", *[*guide.entries()][1:], "all-claims", "api-reference"]
UNFOLD = "document.querySelectorAll('details').forEach(each => each.open = true)"
SCROLLED = """return [...document.querySelectorAll(arguments[0])]
    .filter(each => each.clientWidth && each.scrollWidth > each.clientWidth + 1)
    .map(each => each.textContent.trim().slice(0, 60))"""
COLOURS = """const behind = each => getComputedStyle(each).backgroundColor.startsWith('rgba')
        ? behind(each.parentElement) : getComputedStyle(each).backgroundColor;
    return Object.fromEntries([...document.querySelectorAll('body *')]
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
    browser.get(page.as_uri())


def any_there(browser, selector, expression):
    script = f"return [...document.querySelectorAll(arguments[0])].map(each => {expression})"
    return browser.execute_script(script, selector)


def every(browser, selector, expression):
    """The same for what the page must have, so that a changed selector cannot pass unnoticed."""
    found = any_there(browser, selector, expression)
    assert found, f"nothing matches {selector}"
    return found


def test_every_page_is_reached_by_next_and_is_whole_without_a_network(browser, report):
    browser.get("about:blank")
    browser.get_log("performance")
    visit(browser, report / "index.html")
    formulas = images = 0
    for name in PAGES:
        assert browser.current_url.endswith(f"/{name}.html")
        text = find(browser, "main")[0].text
        assert len(find(browser, "h1")) == len(find(browser, "nav [aria-current]")) == 1
        assert "$" not in text
        assert not any(each in text for each in ("FORMULA", "&lt;", "/tmp", "Warning:"))
        assert find(browser, ".contents a")
        assert all(any_there(browser, "img", "each.naturalWidth && each.alt.length > 20"))
        assert all(any_there(browser, "math", "each.getBoundingClientRect().width"))
        images += len(find(browser, "img"))
        formulas += len(find(browser, "math"))
        for link in set(every(browser, "main a", "each.getAttribute('href')")):
            file, _, anchor = unquote(link).partition("#")
            target = (report / (file or f"{name}.html")).read_bytes()
            assert not anchor or f'id="{anchor}"'.encode() in target, (name, link)
        if name in notebooks().keys() - {"index"}:
            downloads = " ".join(every(browser, "a[download]", "each.href"))
            assert all(end in downloads for end in (".zip", f"{name}.csv", "published.csv"))
        for following in find(browser, "a[rel=next]"):
            following.click()
    assert formulas > 50
    assert images > 30
    assert not browser.get_log("browser")
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    requests = [e["params"]["request"]["url"] for e in events if e["method"].endswith("WillBeSent")]
    assert {url.partition(":")[0] for url in requests} - {"chrome"} == {"file", "data"}


@pytest.mark.parametrize(
    ("width", "whole"),
    [
        (1280, "html, main *:not(math *)"),
        (390, "html, math, .text_cell_render, .board, .tally, .notebooks"),
    ],
)
def test_nothing_is_clipped(browser, report, width, whole):
    """On a phone, only code and tables of numbers may have to be scrolled."""
    clipped, absent = {}, set(whole.split(", "))
    for name in PAGES:
        visit(browser, report / f"{name}.html", width)
        browser.execute_script(UNFOLD)
        absent = {selector for selector in absent if not find(browser, selector)}
        clipped[name] = browser.execute_script(SCROLLED, whole)
    assert not absent
    assert not {name: found for name, found in clipped.items() if found}


def test_on_a_phone_a_claim_and_its_verdict_are_seen_together(browser, report):
    visit(browser, report / "index.html", 390)
    lines, verdicts = (
        every(browser, each, "each.getBoundingClientRect().toJSON()")
        for each in (".board li", ".board .verdict")
    )
    assert len(lines) == len(claims.CLAIMS)
    for line, verdict in zip(lines, verdicts, strict=True):
        assert 0 <= line["left"] <= verdict["left"] < verdict["right"] <= line["right"] <= 390
        assert verdict["bottom"] - line["top"] < 250


def test_on_a_phone_a_figure_is_readable_and_a_tap_shows_it_whole(browser, report):
    visit(browser, report / "far_away.html", 390)
    assert every(browser, "img", "each.getBoundingClientRect().width")[0] > 700
    browser.execute_script("document.querySelector('img').click()")
    assert every(browser, "img", "each.getBoundingClientRect().width")[0] < 390
    assert browser.execute_script(SCROLLED, "html") == []


def test_on_a_phone_what_scrolls_says_so_and_the_names_of_rows_stay(browser, report):
    hinted = "getComputedStyle(each.parentElement, '::before').display == 'block'"
    scrolls, boxes, lines = set(), [], []
    for name in PAGES:
        visit(browser, report / f"{name}.html", 390)
        browser.execute_script(UNFOLD)
        any_there(browser, ".scroll", "each.scrollLeft = 999")
        browser.execute_async_script("setTimeout(arguments[0], 200)")
        found = any_there(browser, ".scroll", f"[{hinted}, each.scrollWidth > each.clientWidth]")
        scrolls |= set(map(tuple, found))
        boxes += any_there(browser, ".dataframe tbody th", "each.getBoundingClientRect().left")
        lines += any_there(browser, "td code", "[each.textContent, each.getClientRects().length]")
    assert scrolls == {(True, True), (False, False)}
    assert min(boxes) >= 0
    assert {count for word, count in lines if word.isidentifier()} == {1}


def test_on_a_phone_the_menu_opens_whole_and_can_be_skipped(browser, report):
    visit(browser, report / "kernel.html", 390)
    assert not any(link.is_displayed() for link in find(browser, "nav a"))
    ActionChains(browser).send_keys(Keys.TAB).perform()
    assert browser.switch_to.active_element.text == "Skip to the content"
    browser.execute_script("document.activeElement.blur()")
    find(browser, ".menu")[0].click()
    links = find(browser, "nav a")
    assert [link.get_attribute("href").rpartition("/")[2][:-5] for link in links] == PAGES
    assert all(0 < link.rect["x"] + link.rect["width"] <= 390 for link in links)
    assert "Why a cube" in [link.text for link in links]


def test_the_front_page_says_how_much_reproduces_and_links_every_notebook(browser, report):
    visit(browser, report / "index.html")
    total, *parts = map(int, re.findall(r"\d+", find(browser, ".headline")[0].text))
    assert total == sum(parts) == sum(claim.source != OURS for claim in claims.CLAIMS)
    total, *parts = map(int, re.findall(r"\d+", find(browser, ".aims")[0].text))
    assert total == sum(parts) == sum(claim.source == OURS for claim in claims.CLAIMS)
    assert len(find(browser, ".notebooks a")) == len(notebooks()) - 1


def test_a_notebook_is_saved_and_not_shown(browser, report, tmp_path):
    options = {"behavior": "allow", "downloadPath": str(tmp_path)}
    browser.execute_cdp_cmd("Browser.setDownloadBehavior", options)
    visit(browser, report / "kernel.html")
    browser.execute_script(UNFOLD)
    find(browser, ".downloads a")[0].click()
    WebDriverWait(browser, 20).until(lambda _: zipfile.is_zipfile(tmp_path / "01_kernel.zip"))
    assert zipfile.ZipFile(tmp_path / "01_kernel.zip").namelist() == ["01_kernel.ipynb"]


def test_a_copied_example_is_plain_python(browser, report):
    visit(browser, report / "api-reference.html")
    copy = "(getSelection().selectAllChildren(each), getSelection().toString())"
    for example in every(browser, ".entry .highlight pre", copy):
        ast.parse(example)


def test_table_2_is_in_the_open_and_lacks_only_lsun(browser, report):
    visit(browser, report / "ood_detection.html")
    table = find(browser, "main")[0].text.partition("run. Table 2.")[2]
    absent = [line for line in table.splitlines() if "not run" in line]
    assert absent
    assert all("LSUN" in line for line in absent)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_stands_out_from_its_background(browser, report, scheme):
    features = [{"name": "prefers-color-scheme", "value": scheme}]
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
    faint = {}
    for name in PAGES:
        visit(browser, report / f"{name}.html")
        pairs = browser.execute_script(COLOURS)
        assert len(pairs) > 1
        for colours, text in pairs.items():
            darker, lighter = sorted(map(luminance, colours.split(" on ")))
            if (lighter + 0.05) / (darker + 0.05) < 4.5:  # the least that WCAG allows
                faint[colours] = name, text
    assert not faint


def test_there_is_a_dark_theme(browser, report):
    visit(browser, report / "kernel.html")
    for scheme, sign in {"light": 1, "dark": -1}.items():
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        for selector in ("body", ".method .highlight", "blockquote"):
            paper, ink = (
                int(every(browser, selector, f"getComputedStyle(each).{part}")[0][4:].split(",")[0])
                for part in ("backgroundColor", "color")
            )
            assert sign * (paper - ink) > 150


def test_the_method_is_open_and_the_plumbing_unfolds_on_a_click(browser, report):
    visit(browser, report / "kernel.html")
    assert "def probit" in find(browser, "main")[0].text
    assert not find(browser, "details.code pre")[0].is_displayed()
    find(browser, ".code summary")[0].click()
    assert "profile" in find(browser, "details.code pre")[0].text


def test_each_verdict_leads_to_its_rule_and_its_numbers(browser, report):
    visit(browser, report / "index.html")
    links = every(browser, ".board a", "[each.hash.slice(1), each.textContent]")
    visit(browser, report / "all-claims.html")
    parts = "[each.id, [each.querySelector('.verdict').textContent, !!each.querySelector('td')]]"
    cases = dict(every(browser, ".case", parts))
    assert all(numbers == (verdict != "not run") for verdict, numbers in cases.values())
    sections = dict(every(browser, ".claim", "[each.firstElementChild.id, each.textContent]"))
    assert all("The rule:" in sections[at] and verdict in sections[at] for at, verdict in links)
    absent = [anchor for anchor, (verdict, _) in cases.items() if verdict == "not run"]
    assert absent
    assert all("lsun" in anchor for anchor in absent)
