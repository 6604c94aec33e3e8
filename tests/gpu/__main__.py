"""Run every notebook and the device tests on a GPU, and write down what ran where.

It needs neither a network nor make, and installs nothing outside a temporary folder.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).resolve().parents[2]
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
LEAST_WORK = 10  # tensors made on the device; merely trying the device makes two


class Outcome(NamedTuple):
    name: str
    device: str
    seconds: float
    problem: str  # empty if it passed
    log: str


class Check:
    """Runs each notebook and each file of tests in a process of its own, from an empty cache."""

    def __init__(self, device, folder, seconds):
        self.device = device
        self.folder = folder
        self.deadline = time.monotonic() + seconds
        paths = [ROOT, ROOT / "notebooks", folder / "packages", os.environ.get("PYTHONPATH")]
        self.variables = os.environ | {
            "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
            "RGPR_CACHE": str(folder / "cache"),
            "OMP_NUM_THREADS": "1",
            "TQDM_DISABLE": "1",
        }

    def install(self, wheels):
        files = sorted(wheels.glob("*.whl"))
        if not files:
            sys.exit(f"{wheels} holds no wheels. docs/contributing.md says how to download them.")
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps"]
        subprocess.run([*pip, "--target", self.folder / "packages", *files], check=True)

    def run(self, path):
        return self.notebook(path) if path.suffix == ".ipynb" else self.tests(path)

    def tests(self, path):
        variables = {} if self.device == "simulated" else {"RGPR_DEVICE": self.device}
        return Outcome(path.name, self.device, *self.pytest([path], variables))

    def notebook(self, path):
        copy = shutil.copy(path, self.folder)  # so that its results go there too
        note = self.folder / f"{path.stem}.json"
        variables = {
            "PYTHONSTARTUP": str(Path(__file__).with_name("kernel.py")),
            "RGPR_CHECKED_DEVICE": self.device,
            "RGPR_DEVICE_NOTE": str(note),
        }
        arguments = ["--nbval-lax", "--nbval-current-env", copy]
        seconds, problem, log = self.pytest(arguments, variables)
        found = json.loads(note.read_text()) if note.exists() else {"device": "unknown"}
        return Outcome(path.name, found["device"], seconds, problem or self.misplaced(found), log)

    def misplaced(self, found):
        if found["device"] != self.device:
            return f"it did not run on {self.device}"
        if found["work"] is not None and found["work"] < LEAST_WORK:
            return f"it chose {self.device}, but computed nothing there"
        return ""

    def pytest(self, arguments, variables):
        """The seconds that it took, any problem, and what it printed."""
        start = time.monotonic()
        try:
            done = subprocess.run(
                [*PYTEST, *arguments],
                cwd=ROOT,
                env=self.variables | variables,
                timeout=self.deadline - start,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
        except subprocess.TimeoutExpired:
            return time.monotonic() - start, "the time was up", ""
        return time.monotonic() - start, "it failed" if done.returncode else "", done.stdout


def record(outcomes, device, seconds):
    names = {"mps": "Apple's GPU", "simulated": "a device simulated on the CPU, which is no GPU"}
    hardware = names.get(device) or torch.cuda.get_device_name()
    passed = sum(not outcome.problem for outcome in outcomes)
    lines = [
        f"{passed} of {len(outcomes)} passed on {hardware}, in {seconds:.0f} s.",
        f"{datetime.now(UTC):%Y-%m-%d}, Python {sys.version.split()[0]}, torch {torch.__version__}",
        "",
        "| File | Device | Seconds | Result |",
        "| --- | --- | --- | --- |",
    ]
    for name, used, took, problem, _ in outcomes:
        lines.append(f"| {name} | {used} | {took:.0f} | {problem or 'passed'} |")
    return "\n".join(lines) + "\n"


def parsed(arguments):
    parser = argparse.ArgumentParser(prog="python -m tests.gpu", description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="only these notebooks or tests")
    parser.add_argument("--wheels", type=Path, help="a folder with the wheels of wheels.txt")
    parser.add_argument("--device", choices=["cuda", "mps", "simulated"], default="cuda")
    parser.add_argument("--record", type=Path, default="gpu-check.md", help="the file to write")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count(), 16), help="at a time")
    parser.add_argument("--seconds", type=float, default=540, help="after which it gives up")
    return parser.parse_args(arguments)


def main(arguments=None):
    options, start = parsed(arguments), time.monotonic()
    if options.device != "simulated" and not getattr(torch, options.device).is_available():
        sys.exit(f"torch finds no {options.device}. To rehearse, pass --device simulated.")
    _guide, *notebooks = sorted(ROOT.glob("notebooks/*.ipynb"))  # the guide has no code
    every = [*sorted(ROOT.glob("tests/device/test_*.py")), *notebooks]
    files = [path.resolve() for path in options.files] or every
    outcomes = []
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(options.jobs) as pool:
        check = Check(options.device, Path(folder), options.seconds)
        if options.wheels:
            check.install(options.wheels)
        for outcome in pool.map(check.run, files):
            outcomes.append(outcome)
            print(f"{outcome.name}: {outcome.problem or 'passed'}", flush=True)
            if outcome.problem:
                print(outcome.log, flush=True)
    text = record(outcomes, options.device, time.monotonic() - start)
    options.record.write_text(text, encoding="utf-8")
    print(text)
    return 1 if any(outcome.problem for outcome in outcomes) else 0


if __name__ == "__main__":
    sys.exit(main())
