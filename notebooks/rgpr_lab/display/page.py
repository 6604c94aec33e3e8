"""How sentences, tables and figures reach a notebook's page, in the open or folded."""

from __future__ import annotations

import base64
import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from html import escape
from typing import Any

from IPython.display import display
from IPython.utils.capture import capture_output
from PIL import Image

# Python's own form of a warning starts with the path of a temporary file, which holds the cell.
warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"


def show(html: str, text: str) -> None:
    """Display HTML, with a plain text for terminals."""
    display({"text/html": html, "text/plain": text}, raw=True)


def say(*sentences: str) -> None:
    """Display a paragraph whose numbers are computed, so that they cannot go stale."""
    text = " ".join(sentences).replace("%", "\N{NO-BREAK SPACE}%")
    show(f'<p class="finding">{escape(text)}</p>', text)


def caption(item: str) -> None:
    """Name what the next figure or table reproduces, such as "RGPR paper, Table 2"."""
    show(f'<p class="reproduces"><strong>{escape(item)}</strong></p>', item)


def fold(summary: str, html: str) -> str:
    """HTML that opens on a click. Both arguments are HTML."""
    return f'<details><summary style="cursor: pointer">{summary}</summary>{html}</details>'


@contextmanager
def folded(title: str) -> Iterator[None]:
    """Gather all that a block displays into one output, which opens on a click."""
    with capture_output(stdout=False, stderr=False) as captured:
        yield
    show(fold(escape(title), "".join(map(markup, captured.outputs))), title)


def drawn(draw: Callable[[], object]) -> Any:
    """The one output of `draw`, in place of displaying it."""
    with capture_output(stdout=False, stderr=False) as captured:
        draw()
    (output,) = captured.outputs
    return output


def markup(output: Any) -> str:
    """A displayed table or figure as HTML."""
    if (picture := output.data.get("image/png")) is None:
        return str(output.data["text/html"])
    png = base64.b64decode(picture) if isinstance(picture, str) else picture
    text = base64.b64encode(_with_palette(png)).decode()
    alt = escape(output.metadata["image/png"]["alt"])
    return f'<img alt="{alt}" src="data:image/png;base64,{text}" style="max-width: 100%">'


def _with_palette(png: bytes) -> bytes:
    """The picture in 256 colours. A plot looks the same, at about a quarter of the size."""
    picture, smaller = Image.open(io.BytesIO(png)).convert("RGB"), io.BytesIO()
    picture.quantize(method=Image.Quantize.MAXCOVERAGE).save(smaller, "png", optimize=True)
    return smaller.getvalue()
