"""An executed notebook as HTML that needs no script: formulas, links, figures and contents."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import jinja2
import latex2mathml.converter
import nbconvert
import nbformat

LOADER = jinja2.PackageLoader("rgpr_lab.runner.report")
_MATH = re.compile(r"`[^`]*`|\$\$(.+?)\$\$|\$([^$]+)\$", re.DOTALL)  # code spans are skipped
_LINK = re.compile(r"\[([^\[\]]*)\]\((?:\d+_)?(\w+)\.ipynb(#[\w-]+)?\)")


class Article(NamedTuple):
    """A notebook's page."""

    title: str = ""  # its first heading
    body: str = ""
    contents: tuple[tuple[str, str], ...] = ()  # each section's anchor and heading


def article(path: Path, pages: Mapping[str, str]) -> Article:
    """Convert a notebook, whose links to those among `pages` then lead to their pages."""
    body = _converted(path, pages)
    contents = []

    def anchored(found: re.Match[str]) -> str:
        anchor = "-".join(re.findall(r"\w+", re.sub(r"<[^>]*>", "", found[1])))
        contents.append((anchor, found[1]))
        return f'<h2 id="{anchor}">{found[1]}</h2>'

    body = re.sub(r"<h2[^>]*>(.*?)</h2>", anchored, body)
    title = re.search(r"<h1.*?</h1>", body)
    heading = title[0] if title else ""
    return Article(heading, body.replace(heading, "", 1), tuple(contents))


def scrollable(markup: str) -> str:
    """Put each table and picture into a box that scrolls sideways. A click zooms a picture."""
    box = '<div class="wide"><div class="scroll" tabindex="0">{}</div></div>'.format
    switch = '<label class="figure"><input type="checkbox" aria-label="Zoom the figure">'
    markup = re.sub(r"<img[^>]*>", lambda found: box(f"{switch}{found[0]}</label>"), markup)
    return re.sub(r"<table.*?</table>", lambda found: box(found[0]), markup, flags=re.DOTALL)


def cover(path: Path, tag: str = "cover") -> dict[str, str] | None:
    """The picture of the cell that has this tag, as `png` and `alt`."""
    for cell in nbformat.read(path, as_version=4).cells:
        for output in cell.get("outputs", ()) if tag in cell.metadata.get("tags", ()) else ():
            if "image/png" in output.get("data", {}):
                alt = output.metadata.get("image/png", {}).get("alt", "")
                return {"png": output.data["image/png"].strip(), "alt": alt}
    return None


def _converted(path: Path, pages: Mapping[str, str]) -> str:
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
        text, name, anchor = found.groups("")
        return f"[{text}]({pages[name]}.html{anchor})" if name in pages else text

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
        extra_loaders=[LOADER],
        exclude_input_prompt=True,
        exclude_output_prompt=True,
        exclude_anchor_links=True,
    )
    body, _ = exporter.from_notebook_node(executed)
    for number, formula in enumerate(formulas):
        body = body.replace(f"FORMULA{number}HERE", formula)
    return body
