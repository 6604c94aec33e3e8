"""The arguments of the `rgpr` command, and its exit status."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from rgpr_lab.experiments.checks import positive
from rgpr_lab.runner.notebooks import catalogue

_NEEDED = (
    "papermill",
    "myst_nb",
    "furo",
    "latex2mathml",
    "seaborn",
    "distributed",
    "chardet",
    "cryptography",
)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. The exit status is 1 if a notebook failed, and 2 if the call was refused."""
    options = _parser().parse_args(arguments)
    try:
        if options.command not in (_list, _copy):
            _require_extra()
        return 0 if options.command(options) else 1
    except (ValueError, ImportError, OSError) as error:
        print(f"rgpr: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("rgpr: interrupted. To go on, give the same command again.", file=sys.stderr)
        return 130


def _require_extra() -> None:
    if missing := [module for module in _NEEDED if find_spec(module) is None]:
        raise ImportError(
            f"Running notebooks needs {', '.join(missing)}, from the extra 'notebooks'. "
            'In a clone of rgpr, run: pip install ".[notebooks]"'
        )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rgpr", description="Run the rgpr notebooks.")
    parser.add_argument("--version", action="version", version=version("rgpr"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _, run, sweep, report, copy, keep, pretrain = parsers = [
        commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        for name, text in {
            "list": "Show the notebooks and their parameters.",
            "run": "Run one notebook.",
            "sweep": "Run a notebook for every combination of parameter values.",
            "report": "Write an HTML report of a new run of every notebook, or of a folder.",
            "copy": "Copy the notebooks to a folder, for editing.",
            "keep": "Keep finished runs as the recorded ones, in a clone of rgpr.",
            "pretrain": "Train a profile's networks ahead of the notebooks.",
        }.items()
    ]
    actions = _list, _run, _sweep, _report, _copy, _keep, _pretrain
    for each, command in zip(parsers, actions, strict=True):
        each.set_defaults(command=command)

    run.add_argument("notebook", help="its name, as `rgpr list` shows it, or an .ipynb file")
    sweep.add_argument("notebook", help="its name, an .ipynb file, or a .yaml file of grids")
    for each in (run, sweep):
        each.add_argument(
            "-p",
            "--parameter",
            nargs=2,
            action="append",
            default=[],
            metavar=("NAME", "VALUE"),
            help="set a parameter; may be repeated",
        )
    run.add_argument("--out", type=_path, help="folder for what it writes (default: runs)")

    sweep.add_argument(
        "--grid",
        action="append",
        default=[],
        metavar="NAME=A,B",
        help="the values of a parameter; may be repeated; at most 1,000 jobs in all",
    )
    sweep.add_argument("--out", type=_path, required=True, help="the sweep's folder")
    where = sweep.add_mutually_exclusive_group()
    where.add_argument("--workers", type=int, help="local processes (default: 1 a core, up to 4)")
    where.add_argument("--scheduler", metavar="ADDRESS", help="use this Dask cluster instead")
    sweep.add_argument("--threads", type=int, help="of each job (default: the cores, shared out)")
    sweep.add_argument("--timeout", type=float, metavar="SECONDS", help="the limit of each job")
    sweep.add_argument("--dry-run", action="store_true", help="check and list the jobs; run none")

    report.add_argument("--profile", help="quick (the default), cpu or paper")
    report.add_argument("--device", help="auto (the default), cpu, cuda or mps")
    report.add_argument(
        "--from",
        dest="source",
        type=_path,
        metavar="FOLDER",
        help="run nothing, and report on this folder of `rgpr sweep` or `rgpr run`",
    )
    report.add_argument("--out", type=_path, default="report", help="folder (default: report)")

    copy.add_argument("folder", type=_path, help="where to; edited files there are never replaced")
    keep.add_argument("files", nargs="+", type=_path, help="results files of cpu runs")
    keep.add_argument("--partial", action="store_true", help="replace only what they measured")
    pretrain.add_argument("--profile", choices=["cpu", "paper"], default="cpu")
    pretrain.add_argument("--device", default="auto", help="auto (the default), cpu, cuda or mps")
    return parser


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _list(options: argparse.Namespace) -> bool:
    for notebook in catalogue.notebooks().values():
        print(f"{notebook.name}: {notebook.title}")
        for parameter in notebook.parameters.values():
            default = f"{parameter.name} = {parameter.default!r}"
            print(f"    {default:<24} {parameter.comment}".rstrip())
    return True


def _copy(options: argparse.Namespace) -> bool:
    catalogue.copy(options.folder)
    print(options.folder)
    return True


def _keep(options: argparse.Namespace) -> bool:
    from rgpr_lab.keep import keep_all

    for file in options.files:
        print(*keep_all(file, partial=options.partial), sep="\n")
    return True


def _pretrain(options: argparse.Namespace) -> bool:
    from rgpr_lab.pretrain import pretrain

    pretrain(options.profile, options.device)
    return True


def _run(options: argparse.Namespace) -> bool:
    from rgpr_lab.runner.notebooks.execution import attempt
    from rgpr_lab.runner.notebooks.messages import show_warnings, summary

    notebook = catalogue.find(options.notebook)
    parameters = notebook.parse(dict(options.parameter))
    if options.out and "out" in parameters:
        raise ValueError("--out and -p out both name the folder: give one of them.")
    out = options.out or _path(parameters.get("out", "runs"))
    succeeded = attempt(notebook, parameters, out)
    show_warnings([out / notebook.path.name])
    if succeeded:
        print(summary(out / notebook.path.name), end="", file=sys.stderr)
        print(out / notebook.path.name)
    return succeeded


def _sweep(options: argparse.Namespace) -> bool:
    from rgpr_lab.runner.sweeps import grid, sweep
    from rgpr_lab.runner.sweeps.sweep_folder import SweepFolder

    limits = {"workers": options.workers, "threads": options.threads, "timeout": options.timeout}
    for name, value in limits.items():
        if value is not None:
            positive(f"--{name}", value)
    flags = grid.from_flags(options.grid, options.parameter)
    if options.notebook.lower().endswith((".yaml", ".yml")):
        entries = grid.from_file(_path(options.notebook))
    else:
        entries = [(catalogue.find(options.notebook), {})]
    jobs = grid.jobs([(n, {**own, **flags}) for n, own in entries], here=not options.scheduler)
    if options.dry_run:
        print(*sweep.plan(jobs, SweepFolder(options.out))[0], sep="\n")
        return True
    return sweep.sweep(jobs, options.out, scheduler=options.scheduler, **limits)


def _report(options: argparse.Namespace) -> bool:
    from rgpr_lab.runner.report import pages

    shared = {
        name: v for name in ("profile", "device") if (v := getattr(options, name)) is not None
    }
    if options.source and shared:
        raise ValueError("--from runs nothing, so it takes neither --profile nor --device.")
    if options.source:
        complete = pages.of_folder(options.source, options.out)
    else:
        complete = pages.of_new_run(shared, options.out)
    print(options.out / "index.html")
    return complete
