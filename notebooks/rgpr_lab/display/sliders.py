"""A figure that has sliders in Jupyter, and is always an ordinary output that is saved."""

from __future__ import annotations

import base64
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import IPython
import ipywidgets
from IPython.display import DisplayHandle, display

from rgpr_lab.display import page

# A widget ends with its kernel, and JupyterLab then shows an error in its place. These rules hide
# that error, and show the still figure instead.
_WITHOUT_SLIDERS = """<style>
.jp-OutputArea:has(.still):not(:has(.widget-slider)) {
    .jp-OutputArea-output:is(.lm-Panel, .jp-RenderedImage) { display: none; }
    .still { display: block !important; }
}
</style>"""


def show(draw: Callable[..., None], **ranges: tuple[str, float, float, float]) -> None:
    """Call `draw`, with a logarithmic slider (label, start, least, most) for each argument."""
    values = {name: start for name, (_, start, _, _) in ranges.items()}
    if not _attended():
        draw(**values)
        return
    sliders = {
        name: ipywidgets.FloatLogSlider(
            start,
            min=math.log10(min(start, least)),
            max=math.log10(max(start, most)),
            description=label,
            continuous_update=False,
        )
        for name, (label, start, least, most) in ranges.items()
    }
    box = ipywidgets.HBox([*sliders.values()])
    display(box._repr_mimebundle_() | {"text/plain": ""}, raw=True)
    picture = ipywidgets.Image(layout={"max_width": "100%"})
    still, live = DisplayHandle(), DisplayHandle()

    def redraw(send: Callable[..., None]) -> None:
        """The widget outlives a reload of the page, and the plain picture is for other viewers."""
        new = page.drawn(partial(draw, **{name: each.value for name, each in sliders.items()}))
        png = new.data["image/png"]
        picture.value = base64.b64decode(png) if isinstance(png, str) else png
        hidden = f'<div class="still" style="display: none">{page.markup(new)}</div>'
        send(still, {"text/html": _WITHOUT_SLIDERS + hidden}, raw=True)
        send(live, picture._repr_mimebundle_() | new.data, metadata=new.metadata, raw=True)

    redraw(DisplayHandle.display)
    for slider in sliders.values():
        slider.observe(lambda _: redraw(DisplayHandle.update), "value")


def _attended() -> bool:
    """A front end with a person before it accepts input; papermill, nbconvert and nbval do not."""
    shell: Any = IPython.get_ipython()
    return hasattr(shell, "kernel") and shell.kernel.get_parent()["content"].get(
        "allow_stdin", False
    )
