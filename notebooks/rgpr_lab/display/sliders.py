"""A figure that has sliders in Jupyter, and is always an ordinary output that is saved."""

from __future__ import annotations

import base64
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import IPython
import ipywidgets
from IPython.display import display

from rgpr_lab.display import page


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
    display(ipywidgets.HBox([*sliders.values()]))
    picture = ipywidgets.Image(layout={"max_width": "100%"})

    def output() -> dict[str, Any]:
        """A widget, which outlives a reload of the page, and a picture for the saved notebook."""
        new = page.drawn(partial(draw, **{name: each.value for name, each in sliders.items()}))
        png = new.data["image/png"]
        picture.value = base64.b64decode(png) if isinstance(png, str) else png
        return {
            "obj": picture._repr_mimebundle_() | new.data,
            "metadata": new.metadata,
            "raw": True,
        }

    first = output()
    handle = display(first.pop("obj"), **first, display_id=True)

    for slider in sliders.values():
        slider.observe(lambda _: handle.update(**output()), "value")


def _attended() -> bool:
    """A front end with a person before it accepts input; papermill, nbconvert and nbval do not."""
    shell: Any = IPython.get_ipython()
    return hasattr(shell, "kernel") and shell.kernel.get_parent()["content"].get(
        "allow_stdin", False
    )
