"""The docstrings of the API reference, taken apart."""

import importlib
import inspect
from textwrap import dedent
from typing import NamedTuple

import docstring_parser

from rgpr_lab.runner.report import reference


class Entry(NamedTuple):
    name: str
    parameters: list[str]  # of its signature
    explained: list[str]  # in its docstring
    example: str  # in the form of a doctest


def entries(module):
    """A module's own entry, and then one for each of its public names and their methods."""
    yield entry(module, importlib.import_module(module))
    for name, item in reference.public(module).items():
        yield entry(name, item)
        for method in reference.METHODS.get(item.__name__, "").split():
            yield entry(f"{name}.{method}", getattr(item, method))


def entry(name, item):
    parsed = docstring_parser.parse(inspect.getdoc(item) or "", docstring_parser.Style.GOOGLE)
    explained = [each.arg_name for each in parsed.params if each.args[0] == "param"]
    example = "\n".join(each.description or "" for each in parsed.examples)
    return Entry(name, parameters(item), explained, dedent(example))


def parameters(item):
    if inspect.ismodule(item) or item.__name__ in reference.RESULTS:
        return []
    if item.__name__ == "DSCSKernel":  # its arguments are GPyTorch's
        return ["kwargs"]
    signature = inspect.signature(item.__init__ if inspect.isclass(item) else item)
    return [name for name in signature.parameters if name != "self"]
