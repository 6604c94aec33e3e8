"""`rgpr list`, `rgpr run` and `rgpr report`."""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import rgpr
from rgpr.arguments import choice
from rgpr.extras import require
from rgpr.runner.catalogue import notebooks


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. The exit status is 1 if a notebook failed, and 2 if the call was refused."""
    options = _parser().parse_args(arguments)
    try:
        if options.command is not _list:
            require(
                "notebooks",
                "Running notebooks",
                "papermill",
                "nbconvert",
                "latex2mathml",
                "seaborn",
            )
        return int(options.command(options))
    except (ValueError, ImportError, OSError) as error:
        print(f"rgpr: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("rgpr: interrupted. Training resumes from its last epoch.", file=sys.stderr)
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rgpr", description="Run the rgpr notebooks.")
    parser.add_argument("--version", action="version", version=rgpr.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("list", help="show the notebooks and their parameters").set_defaults(
        command=_list
    )

    run = commands.add_parser("run", help="run one notebook")
    run.add_argument("notebook", help="its name, as `rgpr list` shows it")
    run.add_argument(
        "-p",
        "--parameter",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "VALUE"),
        help="set a parameter; may be repeated",
    )
    run.add_argument(
        "--out", type=Path, help="folder for the executed notebook and its results (default: runs)"
    )
    run.set_defaults(command=_run)

    report = commands.add_parser("report", help="run every notebook and write an HTML report")
    report.add_argument("--profile", default="quick", help="quick (the default), cpu or paper")
    report.add_argument("--device", default="auto", help="auto (the default), cpu, cuda or mps")
    report.add_argument("--out", type=Path, default=Path("report"), help="folder (default: report)")
    report.set_defaults(command=_report)
    return parser


def _list(options: argparse.Namespace) -> int:
    for notebook in notebooks().values():
        print(f"{notebook.name}: {notebook.title}")
        for parameter in notebook.parameters.values():
            default = f"{parameter.name} = {parameter.default!r}"
            print(f"    {default:<22} {parameter.comment}".rstrip())
    return 0


def _run(options: argparse.Namespace) -> int:
    from rgpr.runner.execution import NotebookError, execute

    known = notebooks()
    notebook = known[choice("notebook", options.notebook, known)]
    parameters = notebook.parse(dict(options.parameter))
    if options.out and "out" in parameters:
        raise ValueError("--out and -p out both name the folder: give one of them.")
    try:
        print(
            execute(
                notebook,
                parameters,
                (options.out or Path(parameters.get("out", "runs"))).expanduser(),
            )
        )
    except NotebookError as error:
        print(f"rgpr: {error}", file=sys.stderr)
        return 1
    return 0


def _report(options: argparse.Namespace) -> int:
    from rgpr.runner.execution import NotebookError, execute
    from rgpr.runner.report import write_page

    site, failed = list(notebooks().values()), []
    shared = {"profile": options.profile, "device": options.device}
    jobs = [
        (n, n.parse({key: v for key, v in shared.items() if key in n.parameters})) for n in site
    ]
    for notebook, parameters in jobs:
        start = time.monotonic()
        try:
            execute(notebook, parameters, options.out)
            print(f"{notebook.name}: done in {time.monotonic() - start:.0f} s", flush=True)
        except NotebookError as error:
            print(f"rgpr: {error}", file=sys.stderr)
            failed.append(notebook.name)
        if (options.out / notebook.path.name).exists():  # a failed notebook's page shows its error
            write_page(notebook, site, options.out, options.profile)
    print(options.out / "index.html")
    if failed:
        print(f"rgpr: the report is incomplete. Failed: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0
