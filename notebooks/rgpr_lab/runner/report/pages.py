"""`rgpr report`: which executed notebooks and which measurements a report is made of."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping
from pathlib import Path

import nbformat

from rgpr_lab import results
from rgpr_lab.claims import verdicts
from rgpr_lab.experiments import results_file
from rgpr_lab.runner.notebooks import catalogue
from rgpr_lab.runner.notebooks.execution import finished, require_room
from rgpr_lab.runner.report import publishing, running, site
from rgpr_lab.runner.report.notebook_page import Page
from rgpr_lab.runner.sweeps import grid, sweep_folder

_WITH_RECORDED = (
    "Each claim is judged on the largest run at hand. That is either {}, or one of the recorded "
    "runs that come with rgpr."
)
_SWEEP_ALONE = (
    "Each claim is judged on this sweep's finished jobs alone, averaged over their seeds. Where "
    "several settings fit a case, the largest profile counts, and then the first in the list."
)


def of_new_run(shared: Mapping[str, str], out: Path) -> bool:
    """Run every notebook into `out`, and write the site there. Tell whether all finished."""
    jobs = [
        (
            notebook,
            notebook.parse({key: v for key, v in shared.items() if key in notebook.parameters}),
        )
        for notebook in catalogue.notebooks().values()
    ]
    names = [*site.OWN_PAGES, *(_page_name(notebook.name) for notebook, _ in jobs)]
    publishing.require_room((f"{name}.html" for name in names), out)
    for notebook, parameters in jobs:
        require_room(notebook, parameters, out)
    running.run([grid.Job(*job) for job in jobs], out)
    what = f"this run of the {shared.get('profile', 'quick')} profile"
    return _of_runs([out / notebook.path.name for notebook, _ in jobs], what, out)


def of_folder(folder: Path, out: Path) -> bool:
    """Write the site for the folder of a sweep, or of single runs. Tell whether all finished."""
    if (folder / grid.MARKER).exists():
        return _of_sweep(sweep_folder.SweepFolder(folder), out)
    paths = [path for path in sorted(folder.glob("*.ipynb")) if _was_run(path)]
    if not paths:
        raise ValueError(f"{folder} has no runs. Give the --out of `rgpr sweep` or of `rgpr run`.")
    return _of_runs(paths, "the runs on these pages", out)


def _of_runs(paths: list[Path], what: str, out: Path) -> bool:
    pages, runs = [], []
    for path in paths:
        notebook, executed = catalogue.Notebook.read(path), nbformat.read(path, as_version=4)
        parameters = executed.metadata.papermill.parameters
        given = {
            k: v for k, v in parameters.items() if k != "out" and notebook.defaults.get(k) != v
        }
        problem = "" if finished(executed) else "failed. Its page shows how far it came."
        pages.append(
            Page(_page_name(notebook.name), notebook.name, grid.describe(given), path, problem)
        )
        if not problem and (table := path.with_name(f"{notebook.name}.csv")).exists():
            profile = parameters.get("profile", notebook.defaults.get("profile"))
            runs.append(results_file.read(table).assign(origin=f"This {profile} run"))
    runs += [run for name in catalogue.notebooks() for run in results.recorded(name)]
    site.write(pages, runs, _WITH_RECORDED.format(what), {}, out)
    return _complete(pages)


def _of_sweep(folder: sweep_folder.SweepFolder, out: Path) -> bool:
    pages, tables = [], folder.tables()
    for key, record in folder.records().items():
        path, label = folder.folder(key) / record.file, grid.describe(record.given)
        problems = {"failed": f"failed: {record.error}", "waiting": "has not run yet."}
        executed = path if path.is_file() else None
        problem = problems.get(record.status, "")
        pages.append(Page(_page_name(key), record.notebook, label, executed, problem, is_job=True))
    site.write(pages, verdicts.settings(tables["results.csv"]), _SWEEP_ALONE, tables, out)
    return _complete(pages)


def _page_name(name: str) -> str:
    """A name that a link can hold, and that none of the site's own pages has."""
    if name == "index":
        return "guide"
    plain = re.sub(r"[^\w-]", lambda found: f"-{ord(found[0]):x}", name)
    return f"{plain}-notebook" if plain in (*site.OWN_PAGES, *site.SWEEP_PAGES, "self") else plain


def _complete(pages: list[Page]) -> bool:
    if failed := [f"{page.notebook} {page.label}".strip() for page in pages if page.problem]:
        print(f"rgpr: the report is incomplete. Unfinished: {', '.join(failed)}", file=sys.stderr)
    return not failed


def _was_run(path: Path) -> bool:
    catalogue.Notebook.read(path)  # refuses what is no notebook
    return "papermill" in nbformat.read(path, as_version=4).metadata
