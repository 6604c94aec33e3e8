"""A figure that has sliders in Jupyter, and is a still wherever nobody could move them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import IPython
import ipywidgets
from IPython.display import display


def show(draw: Callable[..., None], **ranges: tuple[str, float, float, float]) -> None:
    """Call `draw`, with a logarithmic slider (label, start, least, most) for each argument."""
    if not _attended():
        draw(**{name: start for name, (_, start, _, _) in ranges.items()})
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
    display(ipywidgets.HBox([*sliders.values()]), ipywidgets.interactive_output(draw, sliders))


def _attended() -> bool:
    """A front end with a person before it accepts input; papermill, nbconvert and nbval do not."""
    shell: Any = IPython.get_ipython()
    return hasattr(shell, "kernel") and shell.kernel.get_parent()["content"].get(
        "allow_stdin", False
    )
