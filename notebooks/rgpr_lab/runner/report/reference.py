"""The pages of the API reference, which Sphinx fills from the docstrings."""

from __future__ import annotations

import importlib
import inspect
from functools import cached_property
from typing import Any

import rgpr
from rgpr_lab.runner.report import sources
from rgpr_lab.runner.report.sources import Files

MODULES = ("rgpr", "rgpr.metrics", "rgpr.plots", "rgpr.kernels", "rgpr.cnngp", "rgpr.gp")
# The methods that users call, each under one class that has it. The others are rgpr's own.
METHODS = {
    "RGPR": "fit tune predict calibrate distance radius module export save to",
    "BaseMethod": "fit tune outputs learn forward examples",
    "SWAG": "fit collect",
    "SVGP": "fit",
    "Prediction": "sets interval accept to_frame",
}
_WITH_PROPERTIES = ("RGPR", "Prediction")
RESULTS = ("Prediction", "ReliabilityBins")  # Users do not build these, so they have no signature.


def public(module: str) -> dict[str, Any]:
    """A module's functions and then its classes, by their full names. `rgpr.fit` is the first."""
    loaded = importlib.import_module(module)
    items = {name: getattr(loaded, name) for name in loaded.__all__}
    names = sorted(items, key=lambda name: (name != "fit", inspect.isclass(items[name])))
    return {f"{module}.{name}": items[name] for name in names if callable(items[name])}


def pages() -> Files:
    """A list of all names, and a page for each."""
    modules = {module: public(module) for module in MODULES}
    found = {"api-reference.rst": sources.rendered("api-reference.rst", modules=modules)}
    for name, item in (each for items in modules.values() for each in items.items()):
        is_class = inspect.isclass(item)
        found[f"reference/{name}.rst"] = sources.rendered(
            "entry.rst",
            name=name,
            is_class=is_class,
            is_base=is_class and issubclass(item, rgpr.BaseMethod),
            is_result=item.__name__ in RESULTS,
            properties=_properties(item),
            methods=METHODS.get(item.__name__, "").split(),
        )
    return {name: text.encode() for name, text in found.items()}


def _properties(item: Any) -> list[str]:
    if item.__name__ not in _WITH_PROPERTIES:
        return []
    found = (name for name, m in vars(item).items() if isinstance(m, property | cached_property))
    return [name for name in found if not name.startswith("_")]
