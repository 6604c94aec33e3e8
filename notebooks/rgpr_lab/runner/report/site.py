"""The pages of the site: the scoreboard, the executed notebooks, the manual and the reference."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import nbformat
import pandas as pd

from rgpr_lab import claims, results
from rgpr_lab.claims.tally import Tally
from rgpr_lab.claims.verdicts import OURS, PAPER, POSTER
from rgpr_lab.experiments import environment, results_file
from rgpr_lab.runner.report import (
    menu,
    notebook_page,
    paper_items,
    publishing,
    reference,
    sources,
    summary,
)
from rgpr_lab.runner.report.notebook_page import Page
from rgpr_lab.runner.report.sources import Files

OWN_PAGES = ("index", "paper-items", "all-claims", "api-reference", "search")
SWEEP_PAGES = ("summary", "jobs")
_SUMMARY_ROWS = 2000  # that the page shows


def write(
    pages: Sequence[Page],
    runs: Sequence[pd.DataFrame],
    about: str,
    tables: Mapping[str, pd.DataFrame],
    out: Path,
) -> None:
    """Write `out/index.html`, which judges `runs`, a page for each run, and a sweep's tables."""
    first = {page.notebook: page for page in reversed(pages)}
    targets = sources.manual_pages() | {f"{n}.ipynb": f"{p.name}.ipynb" for n, p in first.items()}
    texts = sources.manual(targets) | reference.pages()  # Sphinx reads these.
    files = {name: results_file.content(table) for name, table in tables.items()}
    files[notebook_page.PUBLISHED] = results.PUBLISHED.read_bytes()

    places: list[paper_items.Place] = []
    for page in pages:
        notebook = page.prepared(targets, files)
        places += paper_items.anchored(page, notebook)
        texts[f"{page.name}.ipynb"] = nbformat.writes(notebook).encode()

    def add(name: str, **values: Any) -> None:
        text = sources.rendered(f"{name}.md", pages=pages, first=first, **values)
        texts[f"{name}.md"] = text.encode()

    board = claims.scoreboard(runs)
    tallies = {source: Tally.of(board, source) for source in (PAPER, POSTER, OURS)}
    items = {source: [*paper_items.items(source, board, places)] for source in paper_items.ITEMS}
    add("all-claims", tallies=tallies, published=notebook_page.PUBLISHED)
    add("paper-items", items=items)
    if tables:
        shown = tables["summary.csv"].head(_SUMMARY_ROWS)
        counts = {"shown": len(shown), "total": len(tables["summary.csv"])}
        add("summary", tables=[*summary.tables(shown)], **counts)
        add("jobs")
    add(
        "index",
        about=about,
        cover=sources.with_figure_files(_cover(first.get("toy_classification")), files),
        tallies=tallies,
        papers=Tally.of(board, PAPER, POSTER),
        aims=tallies[OURS],
        seeds=sorted({o.seeds for judged in board for o in judged.outcomes if o.seeds}),
        menu=menu.groups(_in_the_menu(texts, pages)),
        has_manual=bool(sources.manual_pages()),
    )
    publishing.publish(publishing.built(texts) | files, out)


def _in_the_menu(texts: Files, pages: Sequence[Page]) -> list[str]:
    """A sweep's jobs and the reference's entries are many, so each kind has a list of its own."""
    jobs = {page.name for page in pages if page.is_job}
    names = (str(PurePosixPath(name).with_suffix("")) for name in texts)
    return [name for name in names if name not in jobs and not name.startswith("reference/")]


def _cover(page: Page | None) -> str:
    """The toy figure: from this run, or else from the notebook as it comes with rgpr."""
    paths = [page.executed] if page and page.executed else []
    paths += environment.NOTEBOOKS.glob("*_toy_classification.ipynb")
    output = next(filter(None, map(notebook_page.cover, paths)), None)
    return "" if output is None else notebook_page.picture(output)
