"""Executed notebooks and a scoreboard as a static site that needs no network and no script."""

from __future__ import annotations

import io
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2
import markupsafe
import mistune
import pandas as pd
import pygments
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonConsoleLexer

import rgpr
from rgpr_lab import claims, results
from rgpr_lab.claims import findings, markup
from rgpr_lab.claims.verdicts import Judged
from rgpr_lab.experiments import environment, own_files, results_file
from rgpr_lab.experiments.files import write_atomically
from rgpr_lab.runner.report import guide, notebook_page, reference, summary

_CLAIMS, _REFERENCE = "all-claims", "api-reference"
_PUBLISHED, _RECORDED = "files/published.csv", "files/recorded/"
_TEMPLATES = jinja2.Environment(loader=notebook_page.LOADER, autoescape=True, trim_blocks=True)
_TEMPLATES.globals |= {"markup": markup, "meanings": findings.VERDICTS}
_TEMPLATES.filters |= {
    "markdown": lambda text: markupsafe.Markup(mistune.create_markdown(escape=True)(text)),
    "console": lambda code: markupsafe.Markup(
        pygments.highlight(code, PythonConsoleLexer(), HtmlFormatter())
    ),
}
_SUMMARY_ROWS = 2000  # that the page shows


@dataclass(frozen=True)
class Page:
    """One run of a notebook."""

    name: str  # of the page's file
    notebook: str
    label: str = ""  # its parameters
    executed: Path | None = None
    problem: str = ""

    @cached_property
    def title(self) -> str:
        """In the navigation."""
        entry = guide.entries().get(self.notebook)
        return entry.title if entry else self.notebook.replace("_", " ")

    def downloads(self) -> dict[str, tuple[str, Path]]:
        """By their place in the site: the files that the page links, each with its link's text."""
        if self.executed is None:
            return {}
        found = {
            f"files/{self.name}/{self.executed.stem}.zip": ("the notebook, zipped", self.executed)
        }
        if (own := self.executed.with_name(f"{self.notebook}.csv")).is_file():
            found[f"files/{self.name}/{own.name}"] = (
                "the numbers of the tables marked “This … run”",
                own,
            )
        for path in results.recorded_files(self.notebook):
            found[_RECORDED + path.name] = path.stem, path
        return found


def write(
    pages: Sequence[Page],
    runs: Sequence[pd.DataFrame],
    about: str,
    tables: Mapping[str, pd.DataFrame],
    out: Path,
) -> None:
    """Write `out/index.html`, which judges `runs`, a page for each run, and a sweep's tables."""
    front, evidence = Page("index", "What reproduces"), Page(_CLAIMS, "The claims' numbers")
    means, api = Page("summary", "Means over seeds"), Page(_REFERENCE, "API reference")
    listed = guide.entries()
    places = {name: place for place, name in enumerate(listed)}
    pages = sorted(pages, key=lambda page: places.get(page.notebook, len(places)))
    order = [front, *[means] * bool(tables), *pages, evidence, api]
    files = {name: path for page in pages for name, (_, path) in page.downloads().items()}
    files[_PUBLISHED] = results.PUBLISHED
    require_room([page.name for page in order], [*tables, *files], out)
    first = {page.notebook: page.name for page in reversed(pages)}
    shared = {"site": order, "first": first, "version": rgpr.__version__, "published": _PUBLISHED}
    shared["light"], shared["dark"] = (
        HtmlFormatter(style=style).get_style_defs(".highlight")
        for style in ("xcode", "github-dark")
    )

    def render(page: Page, template: str, **values: Any) -> None:
        text = _TEMPLATES.get_template(template).render(page=page, **shared, **values)
        write_atomically(out / f"{page.name}.html", notebook_page.scrollable(text).encode())

    sources: dict[str, list[Judged]] = {}
    for judged in claims.scoreboard(runs):
        sources.setdefault(judged.claim.source, []).append(judged)
    tallies = {name: Counter(judged.verdict for judged in each) for name, each in sources.items()}
    used = [o for each in sources.values() for j in each for o in j.outcomes if o.seeds]
    scale = {"seeds": sorted({o.seeds for o in used}), "scales": _scales(sources)}
    values = {"sources": sources, "tallies": tallies, "about": about, "cover": _cover(pages)}
    values["guide"] = {name: entry for name, entry in listed.items() if entry.question}
    render(front, "scoreboard.html", **values, **scale)
    render(evidence, "claims.html", sources=sources)
    render(api, "reference.html", modules=[[*reference.entries(m)] for m in reference.MODULES])
    for name, path in files.items():
        if name.startswith(_RECORDED):  # with every row whole, so that any reader can filter them
            results_file.write(out / name, results_file.read(path))
        else:
            write_atomically(
                out / name, _zipped(path) if name.endswith(".zip") else path.read_bytes()
            )
    for name, table in tables.items():
        results_file.write(out / name, table)
    if tables:
        rows, shown = tables["summary.csv"], tables["summary.csv"].head(_SUMMARY_ROWS)
        counts = {"shown": len(shown), "total": len(rows)}
        render(means, "summary.html", tables=[*summary.tables(shown)], **counts)
    for page in pages:
        found = page.executed and notebook_page.article(page.executed, first)
        render(page, "notebook.html", article=found or notebook_page.Article())


def require_room(pages: Iterable[str], files: Iterable[str], out: Path) -> None:
    """Refuse to write a site with these pages and files over a file of the user's."""
    names = [*(f"{page}.html" for page in ("index", _CLAIMS, _REFERENCE, *pages)), *files]
    own_files.require_replaceable(out / name for name in [*names, _PUBLISHED])


def _scales(sources: dict[str, list[Judged]]) -> dict[str, tuple[str, str]]:
    """For each notebook, the runs and the seeds that its verdicts rest on."""
    runs, seeds = defaultdict[str, set[str]](set), defaultdict[str, set[int]](set)
    for claim, outcomes in (judged for each in sources.values() for judged in each):
        for outcome in filter(lambda each: each.seeds, outcomes):
            runs[claim.notebook].add(outcome.scale.partition(": ")[0])
            seeds[claim.notebook].add(outcome.seeds)
    return {n: (", ".join(sorted(runs[n])), " or ".join(map(str, sorted(seeds[n])))) for n in runs}


def _zipped(path: Path) -> bytes:
    """A browser shows a notebook on the disk as raw text, but saves an archive."""
    member = zipfile.ZipInfo(path.name)
    member.extra, member.external_attr = own_files.ZIP_MARK, 0o644 << 16
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr(member, path.read_bytes(), zipfile.ZIP_DEFLATED)
    return content.getvalue()


def _cover(pages: Sequence[Page]) -> dict[str, str] | None:
    """The toy figure: from one of the runs, or else from the notebook as it comes with rgpr."""
    paths = [p.executed for p in pages if p.notebook == "toy_classification" and p.executed]
    paths += environment.NOTEBOOKS.glob("*_toy_classification.ipynb")
    return next(filter(None, map(notebook_page.cover, paths)), None)
