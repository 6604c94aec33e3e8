"""What a release's user docs show: `python -m tests.released.interface FILE` writes it down.

Each JSON file in this folder describes one release, and is never rewritten.
"""

import importlib
import inspect
import json
import sys
from pathlib import Path

from rgpr_lab.runner import cli
from rgpr_lab.runner.notebooks import catalogue

MODULES = ["rgpr", "rgpr.kernels", "rgpr.metrics", "rgpr.plots", "rgpr.gp", "rgpr.cnngp"]
# The methods and properties that the manual or the API reference names.
MEMBERS = """accuracy by_tap calibrate calibrated classes collect confidence counts distance edges
entropy examples fit fixed_layers forward interval kl labels layers learn lengthscale mean_network
module mutual_information noise_std novelty outputs p_value predict prior_precision probs radius
save sets single_pass std temperature thread_safe to to_frame tune valid variance""".split()


def signature(function):
    def default(value):
        return "required" if value is inspect.Parameter.empty else repr(value).split(".")[-1]

    return [
        [p.name, p.kind.name, default(p.default) if callable(p.default) else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
        if not p.name.startswith("_")
    ]


def library():
    """For each public name its signature, or None if users do not call it."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            item, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = signature(item) if callable(item) and name != "Prediction" else None
            owners = [kind for kind in getattr(item, "__mro__", ()) if "rgpr" in kind.__module__]
            for key in {key for kind in owners for key in vars(kind) if key in MEMBERS}:
                member = getattr(item, key)
                found[f"{path}.{key}"] = signature(member) if inspect.isfunction(member) else None
    return dict(sorted(found.items()))


def commands():
    parsers = cli._parser()._subparsers._group_actions[0].choices
    return {
        name: sorted(flag for a in parser._actions for flag in a.option_strings or [a.dest])
        for name, parser in parsers.items()
    }


def notebooks():
    return {name: notebook.defaults for name, notebook in catalogue.notebooks().items()}


def write(parts, path):
    lines = []
    for part, content in parts.items():
        body = ",\n".join(f"  {json.dumps(key)}: {json.dumps(v)}" for key, v in content.items())
        lines.append(f' "{part}": {{\n{body}\n }}')
    Path(path).write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    write({f.__name__: f() for f in (library, commands, notebooks)}, sys.argv[1])
