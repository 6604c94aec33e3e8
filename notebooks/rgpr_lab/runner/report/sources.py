"""The Markdown that Sphinx reads: our templates, and the manual with its links led to the site."""

from __future__ import annotations

import base64
import hashlib
import re
import string
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

import jinja2
from markupsafe import Markup

from rgpr_lab.claims import findings, markup
from rgpr_lab.experiments import environment

Files = dict[str, bytes]  # by their paths in a folder
# Code comes first in this pattern, so that nothing in it is taken for a link.
_LINK = re.compile(r"```.*?```|`[^`]*`|!?\[([^\[\]]*)\]\(([^():#]*)(#[^()]*)?\)", re.DOTALL)
_PICTURE = re.compile(r'<img ([^>]*?)src="data:image/png;base64,([^"]*)"[^>]*>')
_TABLE = re.compile(r"<table.*?</table>", re.DOTALL)


def _text(value: object) -> Markup:
    """Anything as Markdown that means just that text."""
    words = " ".join(str(value).split())
    return Markup("".join(f"\\{c}" if c in string.punctuation else c for c in words))


def _block(html: str, kind: str = "") -> Markup:
    """HTML on one line, since an empty line would start Markdown again."""
    return Markup(f'<div class="{kind}">{" ".join(html.splitlines())}</div>')


def scrollable(html: str) -> Markup:
    """With each table in a box that scrolls sideways."""
    box = r'<div class="table-wrapper container" tabindex="0">\g<0></div>'
    return Markup(_TABLE.sub(box, html))


_TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True)
_TEMPLATES.filters |= {"text": _text, "block": _block, "scrollable": scrollable}
_TEMPLATES.globals |= {"markup": markup, "meanings": findings.VERDICTS}


def rendered(template: str, **values: Any) -> str:
    """In a template, a value needs the filter `text` unless it stands in a `block` of HTML."""
    return _TEMPLATES.get_template(template).render(**values)


def manual_pages() -> dict[str, str]:
    """The source of each page of the manual, by the name under which other pages link it."""
    return {path.name: f"docs/{path.name}" for path in sorted(environment.MANUAL.glob("*.md"))}


def manual(targets: Mapping[str, str]) -> Files:
    """Its pages. A comment such as `<!-- search: drift -->` leads that search to its place."""
    found = {}
    for name, source in manual_pages().items():
        text = relinked((environment.MANUAL / name).read_text(encoding="utf-8"), targets)
        found[source] = re.sub(r"<!-- search: (.*) -->", r"```{index} ! \1\n```", text).encode()
    return found


def relinked(text: str, targets: Mapping[str, str]) -> str:
    """Markdown whose links to files lead to their pages. Other such links become plain text.

    Args:
        text: Of a notebook or of the manual.
        targets: The source of each page, by its file's name without the number in front.
    """

    def link(found: re.Match[str]) -> str:
        words, file, anchor = found.groups("")
        if found[0].startswith("`"):
            return found[0]
        if not file:
            return f"[{words}]({anchor.lower()})"
        target = targets.get(re.sub(r"^\d+_", "", PurePosixPath(file).name))
        return f"[{words}](/{target}{anchor.lower()})" if target else words

    return _LINK.sub(link, text)


def with_figure_files(html: str, files: Files) -> str:
    """HTML whose pictures open at their full size on a click. They are added to `files`."""

    def linked(found: re.Match[str]) -> str:
        png = base64.b64decode(found[2])
        name = f"figures/{hashlib.sha256(png).hexdigest()[:16]}.png"
        files[name] = png
        return f'<a class="figure" href="{name}"><img {found[1]}src="{name}"></a>'

    return _PICTURE.sub(linked, html)
