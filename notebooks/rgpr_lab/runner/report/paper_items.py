"""Every figure and table of both papers, and where our own version of it stands in the site."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nbformat import NotebookNode

from rgpr_lab.claims.verdicts import PAPER, POSTER, Judged
from rgpr_lab.results import RECORDED
from rgpr_lab.runner.report.notebook_page import Page

ITEMS = {  # in the order in which they are printed
    PAPER: {
        "Fig. 1": "Confidence around four blobs, near and far",
        "Fig. 2": "Ever more ReLUs become the kernel",
        "Fig. 3": "Where the variance goes, with and without hidden layers",
        "Table 1": "Confidence on far-away noise",
        "Fig. 4": "Scores on rotated digits",
        "Table 2": "Real outliers for a CIFAR-10 network",
        "Fig. 5": "Confidence as images are scaled up",
        "Table 3": "Confidence on the test sets",
        "Fig. 6": "Error bars outside the data",
        "Table 4": "Error bars on four real tables",
        "Table 5": "The errors on those tables",
        "Table 6": "Real outliers for the other data sets",
        "Table 7": "Real outliers for DenseNets",
        "Table 8": "The calibration of those DenseNets",
        "Table 9": "The tuned σ² of each layer",
        "Table 10": "RGPR beside an ensemble",
    },
    POSTER: {
        "Fig. 1": "Scores by the amount of training data",
        "Fig. 2": "Confidence against accuracy",
        "Fig. 3": "Scores by the number of GP layers",
        "Fig. 4": "Doubt about digits and about letters",
        "Table 1": "Structured features against dropout, on CIFAR-10",
        "Table 2": "The same on CIFAR-100",
    },
}
_NUMBERS = re.compile(r"(Fig\.|Table)s? ((?:\d+(?:, | and )?)+)")
# A caption from `page.caption`, and all up to the end of the figure or table that follows it.
_CAPTIONED = re.compile(
    r'<p class="reproduces"><strong>([^<]*), ((?:Fig|Table)[^<]*)</strong></p>'
    r"(.*?(<img [^>]*>|<table.*?</table>))",
    re.DOTALL,
)
_MARK = '<p class="reproduces"'


class Place(NamedTuple):
    """One of our figures or tables."""

    source: str
    names: list[str]  # of the items that it reproduces
    page: Page
    anchor: str
    html: str
    is_recorded: bool
    is_open: bool


class Item(NamedTuple):
    """One of the papers' figures or tables."""

    name: str
    subject: str
    claims: list[Judged]
    place: Place | None


def named_in(text: str) -> list[str]:
    """Such as "Table 4" and "Table 5", for "Tables 4 and 5"."""
    found = _NUMBERS.match(text)
    return [f"{found[1]} {number}" for number in re.findall(r"\d+", found[2])] if found else []


def anchored(page: Page, notebook: NotebookNode) -> Iterator[Place]:
    """Give each caption in a prepared notebook an anchor, and say what stands there."""
    for cell_number, cell in enumerate(notebook.cells):
        outputs = [o.data for o in cell.get("outputs", ()) if "text/html" in o.get("data", {})]
        html = "".join(data["text/html"] for data in outputs)
        for number, found in enumerate(_CAPTIONED.finditer(html)):
            anchor, before = f"item-{cell_number}-{number}", html[: found.start()]
            holder = next(data for data in outputs if f"{_MARK}>" in data["text/html"])
            marked = holder["text/html"].replace(f"{_MARK}>", f'{_MARK} id="{anchor}">', 1)
            holder["text/html"] = marked
            is_open = before.count("<details") == before.count("</details>")
            source, names = f"The {found[1]}", named_in(found[2])
            yield Place(source, names, page, anchor, found[4], RECORDED in found[3], is_open)


def items(source: str, board: Sequence[Judged], places: Sequence[Place]) -> Iterator[Item]:
    """Those of one paper. Of several places, a recorded run's is taken, and then an open one."""
    for name, subject in ITEMS[source].items():
        claims = [j for j in board if j.claim.source == source and name in named_in(j.claim.item)]
        own = [place for place in places if place.source == source and name in place.names]
        best = max(own, key=lambda place: (place.is_recorded, place.is_open), default=None)
        yield Item(name, subject, claims, best)
