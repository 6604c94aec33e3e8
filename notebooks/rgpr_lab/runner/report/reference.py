"""The API reference, read from the signatures and docstrings of the public interface."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Iterator
from functools import cached_property
from textwrap import dedent
from typing import Any, NamedTuple

import docstring_parser

MODULES = ("rgpr", "rgpr.metrics", "rgpr.plots", "rgpr.kernels", "rgpr.cnngp", "rgpr.gp")
# The methods that users call, each under one class that has it. The others are rgpr's own.
_METHODS = {
    "RGPR": "fit tune predict calibrate distance radius module export save to",
    "BaseMethod": "fit tune outputs learn forward examples",
    "SWAG": "fit collect",
    "SVGP": "fit",
    "Prediction": "sets interval accept to_frame",
}
_WITH_PROPERTIES = ("RGPR", "Prediction")


class Entry(NamedTuple):
    """A function, class or method."""

    name: str
    signature: inspect.Signature | None
    text: str
    arguments: dict[str, str]
    attributes: dict[str, str]
    returns: str
    raises: dict[str, str]
    example: str  # in the form of a doctest


def entries(module: str) -> Iterator[Entry]:
    """A module's own entry, and then one for each of its public names."""
    loaded = importlib.import_module(module)
    yield _entry(module, loaded)
    items = {name: getattr(loaded, name) for name in loaded.__all__}
    for name in sorted(items, key=lambda name: (name != "fit", inspect.isclass(items[name]))):
        if callable(item := items[name]):
            yield _entry(f"{module}.{name}", item)
            for method in _METHODS.get(name, "").split():
                yield _entry(f"{module}.{name}.{method}", getattr(item, method))


def _entry(name: str, item: Any) -> Entry:
    parsed = docstring_parser.parse(inspect.getdoc(item) or "", docstring_parser.Style.GOOGLE)
    listed = {
        kind: {p.arg_name: p.description or "" for p in parsed.params if p.args[0] == kind}
        for kind in ("param", "attribute")
    }
    if item.__name__ in _WITH_PROPERTIES:
        properties = inspect.getmembers(
            item, lambda member: isinstance(member, property | cached_property)
        )
        listed["attribute"] |= {
            k: (inspect.getdoc(v) or "").partition("Examples:")[0]
            for k, v in properties
            if not k.startswith("_")
        }
    example = "\n".join(each.description or "" for each in parsed.examples)
    returns = parsed.returns.description or "" if parsed.returns else ""
    text = "\n\n".join(filter(None, [parsed.short_description, parsed.long_description]))
    arguments, attributes = listed.values()
    raises = {each.type_name or "": each.description or "" for each in parsed.raises}
    described = text, arguments, attributes, returns, raises, dedent(example)
    return Entry(name, _signature(item), *described)


def _signature(item: Any) -> inspect.Signature | None:
    """Without annotations. A result, which users do not build, has none."""
    if inspect.ismodule(item) or item.__name__ in ("Prediction", "ReliabilityBins"):
        return None
    if item.__name__ == "DSCSKernel":  # its arguments are GPyTorch's
        return inspect.signature(lambda **kwargs: None)
    parameters = inspect.signature(item.__init__ if inspect.isclass(item) else item).parameters
    plain = [
        each.replace(annotation=each.empty, default=_Named.of(each.default))
        for each in parameters.values()
        if each.name != "self"
    ]
    return inspect.Signature(plain)


class _Named(str):
    """A class as a default, which prints as its name."""

    @classmethod
    def of(cls, default: Any) -> Any:
        is_class = inspect.isclass(default) and default is not inspect.Parameter.empty
        return cls(default.__name__) if is_class else default

    def __repr__(self) -> str:
        return str(self)
