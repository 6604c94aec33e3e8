"""A description of the public interface: `python -m tests.released.interface FILE` writes it.

Each JSON file in this folder was written by a release, and is never rewritten.
"""

import importlib
import inspect
import json
import pkgutil
import sys
from pathlib import Path

import rgpr
from rgpr.runner import cli
from rgpr.runner.notebooks import catalogue

MODULES = ["rgpr", "rgpr.kernels", "rgpr.metrics", "rgpr.gp", "rgpr.cnngp"]


def signature(function):
    def default(value):
        return "required" if value is inspect.Parameter.empty else repr(value).split(".")[-1]

    return [
        [p.name, p.kind.name, default(p.default) if callable(p.default) else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def library():
    """For each public name its signature, or None if it is not called."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            item, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = signature(item) if callable(item) else None
            owners = [kind for kind in getattr(item, "__mro__", ()) if "rgpr" in kind.__module__]
            for key in {key for kind in owners for key in vars(kind) if not key.startswith("_")}:
                member = getattr(item, key)
                found[f"{path}.{key}"] = signature(member) if inspect.isfunction(member) else None
    return dict(sorted(found.items()))


def homes():
    """The module that defines each public class and function."""
    modules = map(importlib.import_module, MODULES)
    items = [getattr(module, name) for module in modules for name in module.__all__]
    return {item.__name__: item.__module__ for item in items if callable(item)}


def commands():
    parsers = cli._parser()._subparsers._group_actions[0].choices
    return {
        name: sorted(flag for a in parser._actions for flag in a.option_strings or [a.dest])
        for name, parser in parsers.items()
    }


def notebooks():
    return {name: notebook.defaults for name, notebook in catalogue.notebooks().items()}


if __name__ == "__main__":
    modules = [module.name for module in pkgutil.walk_packages(rgpr.__path__, "rgpr.")]
    parts = {f.__name__: f() for f in (library, homes, commands, notebooks)} | {"modules": modules}
    lines = []
    for part, content in parts.items():
        items = content.items() if isinstance(content, dict) else dict.fromkeys(content).items()
        body = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in items)
        lines.append(f' "{part}": {{\n{body}\n }}')
    Path(sys.argv[1]).write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
