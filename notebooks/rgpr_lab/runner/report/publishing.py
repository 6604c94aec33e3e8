"""Building the site with Sphinx, and putting it into a folder that may hold the user's files."""

from __future__ import annotations

import hashlib
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from sphinx.application import Sphinx
from sphinx.util.docutils import docutils_namespace, patch_docutils

from rgpr_lab.experiments import own_files
from rgpr_lab.experiments.files import write_atomically
from rgpr_lab.runner.report.sources import Files

_THEME = Path(__file__).with_name("theme")
_LIST = ".rgpr-site"  # It has a line for each file of the site: its checksum and its name.


def built(sources: Files) -> Files:
    """The site that Sphinx makes of these files."""
    with tempfile.TemporaryDirectory() as folder, patch_docutils(), docutils_namespace():
        source, site, cache = (Path(folder, name) for name in ("source", "site", "cache"))
        for name, content in sources.items():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            (source / name).write_bytes(content)
        Sphinx(source, _THEME, site, cache, "html", status=None, warning=sys.stderr).build()
        files = filter(Path.is_file, site.rglob("[!.]*"))
        return {path.relative_to(site).as_posix(): path.read_bytes() for path in files}


def require_room(names: Iterable[str], out: Path) -> None:
    """Refuse to write these files of a site over one of the user's."""
    ours = _written(out)
    own_files.require_replaceable(out / name for name in names if name not in ours)


def publish(files: Files, out: Path) -> None:
    """Write a site to `out`. Pages of an earlier one that it does not replace stay there."""
    require_room(files, out)
    lines = [*_written(out).values(), *(_line(*each) for each in files.items())]
    # The list comes first, so that an interrupted site is still known as ours.
    write_atomically(out / _LIST, "".join(dict.fromkeys(lines)).encode())
    for name, content in files.items():
        write_atomically(out / name, content)


def _written(out: Path) -> dict[str, str]:
    """The files in `out` that are just as a site wrote them, each with its line of the list."""
    if not (out / _LIST).is_file():
        return {}
    found = {}
    for line in (out / _LIST).read_text(encoding="utf-8").splitlines(keepends=True):
        name = line.rstrip("\n").partition(" ")[2]
        if (out / name).is_file() and _line(name, (out / name).read_bytes()) == line:
            found[name] = line
    return found


def _line(name: str, content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()} {name}\n"
