"""One run of a notebook, made ready for Sphinx: with its head, its folds and its downloads."""

from __future__ import annotations

import io
import re
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from html import escape
from pathlib import Path
from typing import Any

import nbformat

from rgpr_lab import results
from rgpr_lab.experiments import results_file
from rgpr_lab.runner.report import sources
from rgpr_lab.runner.report.sources import Files

NotebookNode = Any  # nbformat gives its dictionaries no types.
PUBLISHED = "files/published.csv"
_HEADING = re.compile(r"\s*# (.*)")


@dataclass(frozen=True)
class Page:
    """One run of a notebook."""

    name: str  # of the page's file
    notebook: str
    label: str = ""  # its parameters
    executed: Path | None = None
    problem: str = ""
    is_job: bool = False  # of a sweep, where the parameters tell the pages apart

    @cached_property
    def title(self) -> str:
        """The notebook's first heading, or else its name."""
        heading = _HEADING.match(_opening(self._read()).source)
        title = heading[1] if heading else self.notebook
        return f"{title} ({self.label})" if self.is_job and self.label else title

    def downloads(self) -> Files:
        """Each has a name of its own, which says what it is, also in a folder of downloads."""
        if self.executed is None:
            return {}
        found = {f"files/{self.name}-notebook.zip": _zipped(self.executed)}
        if (own := self.executed.with_name(f"{self.notebook}.csv")).is_file():
            found[f"files/{self.name}-this-run.csv"] = own.read_bytes()
        for path in results.recorded_files(self.notebook):  # With every row whole, to be filtered.
            found[f"files/recorded-{path.name}"] = results_file.content(results_file.read(path))
        return found

    def prepared(self, targets: Mapping[str, str], files: Files) -> NotebookNode:
        """The notebook for Sphinx. Its figures and its downloads are added to `files`."""
        notebook, downloads = self._read(), self.downloads()
        files |= downloads
        opening = _opening(notebook)
        if heading := _HEADING.match(opening.source):
            opening.source = opening.source[heading.end() :]
        # The head names the injected parameters, without the folder, which means nothing here.
        cells = [c for c in notebook.cells if "injected-parameters" not in _tags(c)]
        for cell in cells:
            if cell.cell_type == "markdown":
                cell.source = sources.relinked(cell.source, targets)
            cell.metadata = _folding(cell)
            for output in cell.get("outputs", ()):
                if html := _as_html(output):
                    html = sources.scrollable(sources.with_figure_files(html, files))
                    output.data = {"text/html": str(html)}
        head = sources.rendered("head.md", page=self, downloads=[*downloads, PUBLISHED])
        notebook.cells = [nbformat.v4.new_markdown_cell(head), *cells]
        notebook.metadata = {"language_info": {"name": "python"}}
        return notebook

    def _read(self) -> NotebookNode:
        if self.executed is None:
            return nbformat.v4.new_notebook()
        return nbformat.v4.upgrade(nbformat.read(self.executed, as_version=4))


def cover(path: Path, tag: str = "cover") -> NotebookNode | None:
    """The output with the picture of the cell that has this tag."""
    for cell in nbformat.read(path, as_version=4).cells:
        for output in cell.get("outputs", ()) if tag in _tags(cell) else ():
            if "image/png" in output.get("data", {}):
                return output
    return None


def picture(output: NotebookNode) -> str:
    """An output's picture as HTML."""
    alt = escape(output.metadata.get("image/png", {}).get("alt", ""))
    return f'<img alt="{alt}" src="data:image/png;base64,{output.data["image/png"].strip()}">'


def _as_html(output: NotebookNode) -> str:
    data = output.get("data", {})
    return str(data.get("text/html", picture(output) if "image/png" in data else ""))


def _opening(notebook: NotebookNode) -> NotebookNode:
    """Its first cell of text, or an empty one."""
    texts = (cell for cell in notebook.cells if cell.cell_type == "markdown")
    return next(texts, nbformat.v4.new_markdown_cell())


def _tags(cell: NotebookNode) -> list[str]:
    return list(cell.metadata.get("tags", ()))


def _folding(cell: NotebookNode) -> dict[str, object]:
    """Code is folded under its opening comment, unless its cell has the tag "unfolded"."""
    if cell.cell_type != "code" or "unfolded" in _tags(cell):
        return {}
    first, summary = cell.source.partition("\n")[0], "Code"
    if "parameters" in _tags(cell):
        summary = "The parameters and their defaults"
    elif first.startswith("# ") and "NBVAL" not in first:
        summary = f"Code. {first[2:]}"
    summary = escape(summary).replace("{", "&#123;").replace("}", "&#125;")  # It is a template.
    prompts = {"code_prompt_show": summary, "code_prompt_hide": summary}
    return {"tags": ["hide-input"], "mystnb": prompts}


def _zipped(path: Path) -> bytes:
    """A browser shows a notebook on the disk as raw text, but saves an archive."""
    member = zipfile.ZipInfo(path.name)
    member.external_attr = 0o644 << 16
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr(member, path.read_bytes(), zipfile.ZIP_DEFLATED)
    return content.getvalue()
