"""Executed notebooks and a scoreboard as a static site that needs no network and no script."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import latex2mathml.converter
import nbconvert
import nbformat
import pandas as pd
from pygments.formatters import HtmlFormatter

import rgpr
from rgpr._core.files import write_atomically
from rgpr.experiments import own_files, results_file
from rgpr.paper import claims

_MATH = re.compile(r"`[^`]*`|\$\$(.+?)\$\$|\$([^$]+)\$", re.DOTALL)  # code spans are skipped
_LINK = re.compile(r"\[([^\[\]]*)\]\((?:\d+_)?(\w+)\.ipynb\)")
_LOADER = jinja2.PackageLoader("rgpr.runner.report")
_TEMPLATES = jinja2.Environment(loader=_LOADER, autoescape=True, trim_blocks=True)
_SUMMARY_ROWS = 2000  # that the page shows


@dataclass(frozen=True)
class Page:
    """One run of a notebook."""

    name: str  # of the page's file
    notebook: str
    label: str = ""  # its parameters
    executed: Path | None = None
    problem: str = ""

    @property
    def title(self) -> str:
        """In the navigation."""
        return "guide" if self.notebook == "index" else self.notebook.replace("_", " ")


def write(
    pages: Sequence[Page],
    runs: Sequence[pd.DataFrame],
    about: str,
    tables: Mapping[str, pd.DataFrame],
    out: Path,
) -> None:
    """Write `out/index.html`, which judges `runs`, a page for each run, and a sweep's tables."""
    order = [Page("index", "scoreboard"), *[Page("summary", "summary")] * bool(tables), *pages]
    require_room([page.name for page in order], tables, out)
    first = {page.notebook: page.name for page in reversed(pages)}
    shared = {"site": order, "first": first, "version": rgpr.__version__}
    shared["highlighting"] = HtmlFormatter().get_style_defs(".highlight")

    def render(page: Page, template: str, **values: Any) -> None:
        text = _TEMPLATES.get_template(template).render(page=page, **shared, **values)
        write_atomically(out / f"{page.name}.html", text.encode())

    render(
        order[0], "scoreboard.html", rows=claims.scoreboard(runs).to_dict("records"), about=about
    )
    for name, table in tables.items():
        results_file.write(out / name, table)
    if tables:
        summary = tables["summary.csv"]
        shown = summary.head(_SUMMARY_ROWS).dropna(axis=1, how="all")
        table = shown.loc[:, (shown != "").any()].to_html(
            index=False, na_rep="", float_format="{:.4g}".format
        )
        render(order[1], "summary.html", table=table, shown=len(shown), total=len(summary))
    for page in pages:
        render(page, "page.html", body=_body(page.executed, first) if page.executed else "")


def require_room(pages: Iterable[str], tables: Iterable[str], out: Path) -> None:
    """Refuse to write a site with these pages and tables over a file of the user's."""
    names = [*(f"{page}.html" for page in ("index", *pages)), *tables]
    own_files.require_replaceable(out / name for name in names)


def _body(path: Path, pages: Mapping[str, str]) -> str:
    executed = nbformat.read(path, as_version=4)
    formulas: list[str] = []

    def set_aside(found: re.Match[str]) -> str:  # or Markdown would mangle the formula
        if found[0].startswith("`"):
            return found[0]
        display = "block" if found[1] else "inline"
        try:
            formulas.append(latex2mathml.converter.convert(found[1] or found[2], display=display))
        except Exception:  # its errors have no common class
            return f"`{found[0]}`"
        return f"FORMULA{len(formulas) - 1}HERE"

    def link(found: re.Match[str]) -> str:
        return f"[{found[1]}]({pages[found[2]]}.html)" if found[2] in pages else found[1]

    for cell in executed.cells:
        if cell.cell_type == "markdown":
            cell.source = _LINK.sub(link, _MATH.sub(set_aside, cell.source))
    # The page's head names these parameters, without the folder, which means nothing to a reader.
    executed.cells = [
        c for c in executed.cells if "injected-parameters" not in c.metadata.get("tags", ())
    ]
    exporter = nbconvert.HTMLExporter(
        template_name="basic",
        template_file="folded.html",
        extra_loaders=[_LOADER],
        exclude_input_prompt=True,
        exclude_output_prompt=True,
        exclude_anchor_links=True,
    )
    body, _ = exporter.from_notebook_node(executed)
    for number, formula in enumerate(formulas):
        body = body.replace(f"FORMULA{number}HERE", formula)
    return body
