"""Executed notebooks as a static site that needs no network."""

from __future__ import annotations

import re
from pathlib import Path

import jinja2
import latex2mathml.converter
import nbconvert
import nbformat
from pygments.formatters import HtmlFormatter

from rgpr.files import write_atomically
from rgpr.runner.catalogue import Notebook

_MATH = re.compile(r"`[^`]*`|\$\$(.+?)\$\$|\$([^$]+)\$", re.DOTALL)  # code spans are skipped
_TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader("rgpr.runner"), autoescape=True)


def write_page(notebook: Notebook, site: list[Notebook], out: Path, profile: str) -> None:
    """Turn the executed copy of `notebook` in `out` into `out/NAME.html`."""
    executed = nbformat.read(out / notebook.path.name, as_version=4)
    formulas: list[str] = []

    def set_aside(found: re.Match[str]) -> str:  # or Markdown would mangle the formula
        if found[0].startswith("`"):
            return found[0]
        display = "block" if found[1] else "inline"
        formulas.append(latex2mathml.converter.convert(found[1] or found[2], display=display))
        return f"FORMULA{len(formulas) - 1}HERE"

    for cell in executed.cells:
        if cell.cell_type == "markdown":
            cell.source = _MATH.sub(set_aside, cell.source)
            for other in site:
                cell.source = cell.source.replace(f"]({other.path.name})", f"]({other.name}.html)")
    # The folder that the report was written to means nothing to its readers.
    executed.cells = [
        c for c in executed.cells if "injected-parameters" not in c.metadata.get("tags", ())
    ]
    exporter = nbconvert.HTMLExporter(
        template_name="basic",
        exclude_input_prompt=True,
        exclude_output_prompt=True,
        exclude_anchor_links=True,
    )
    body, _ = exporter.from_notebook_node(executed)
    page = _TEMPLATES.get_template("page.html").render(
        body=re.sub(r"FORMULA(\d+)HERE", lambda found: formulas[int(found[1])], body),
        notebook=notebook,
        site=site,
        profile=profile,
        highlighting=HtmlFormatter().get_style_defs(".highlight"),
    )
    write_atomically(out / f"{notebook.name}.html", page.encode())
