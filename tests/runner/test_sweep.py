"""Sweeps with real Dask processes and real kernels, all on loopback."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import psutil
import pytest

import rgpr
from rgpr_lab import results
from rgpr_lab.runner.cli import main
from rgpr_lab.runner.sweeps.sweep_folder import VERSION, SweepFolder

BIN = Path(sys.executable).parent
SAVED = Path(__file__).parents[1] / "saved"
# Notes its kernel, waits while a file tells it to, and writes one measurement without torch.
JOB = f"""
import csv, json, os, pathlib, time
here = pathlib.Path(os.environ["SIGNALS"])
(here / f"started-{{seed}}-{{os.getpid()}}").touch()
if (here / f"raise-{{seed}}").exists(): raise ValueError("planted")
if (here / f"die-{{seed}}").exists(): os._exit(1)
while (here / f"hold-{{seed}}").exists(): time.sleep(0.05)
row = dict.fromkeys({list(results.COLUMNS)}, "")
row |= dict(format_version=1, notebook="demo", metric="m", value=seed * rate)
row |= dict(parameters=json.dumps(dict(seed=seed)), device=os.environ.get("OMP_NUM_THREADS"))
with open(os.path.join(out, "demo.csv"), "w") as file:
    csv.writer(file).writerows([row.keys(), row.values()])
"""


@pytest.fixture
def demo(add, tmp_path, monkeypatch):
    monkeypatch.setenv("SIGNALS", str(tmp_path))
    monkeypatch.setenv("DASK_TEMPORARY_DIRECTORY", str(tmp_path / "dask"))
    return add("1_demo", JOB)


@pytest.fixture
def spawn():
    started = []

    def spawn(program, arguments):
        command = [BIN / program, *arguments.split()]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        # A job in a shell's background inherits an ignored Ctrl-C.
        options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
        started.append(psutil.Popen(command, start_new_session=True, **options))
        return started[-1]

    yield spawn
    for process in started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.stdout.close()
        process.wait()


def until(condition):
    deadline = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


def kernels(seed="*"):
    return [int(path.name.rpartition("-")[2]) for path in Path().glob(f"started-{seed}-*")]


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def statuses():
    return {r.parameters["seed"]: r.status for r in SweepFolder(Path("out")).records().values()}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def answers(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def test_failures_stop_no_other_job_and_a_rerun_does_only_them(demo, capsys):
    signals = [Path(name) for name in ("raise-1", "die-2", "hold-3")]
    for path in signals:
        path.touch()
    command = "sweep demo --grid seed=0,1,2,3,4 -p rate -2 --out out --threads 3"
    assert main(f"{command} --timeout 12".split()) == 1
    errors = capsys.readouterr().err
    for expected in ("1 failed: ValueError: planted", "2 failed: Kernel died", "3 failed: it was"):
        assert f"seed={expected}" in errors
    assert pd.read_csv("out/results.csv").seed.tolist() == [0, 4]
    assert all(map(gone, kernels()))

    for path in signals:
        path.unlink()
    assert main(command.split()) == 0
    assert [len(kernels(seed)) for seed in range(5)] == [1, 2, 2, 2, 1]
    rows, (summary,) = pd.read_csv("out/results.csv"), pd.read_csv("out/summary.csv").itertuples()
    assert rows.value.tolist() == [0, -2, -4, -6, -8]
    assert set(zip(rows.rate, rows.device, strict=True)) == {(-2, 3)}
    assert (summary.mean, summary.std, summary.runs) == (-4, pytest.approx(10**0.5), 5)
    assert summary.standard_error == pytest.approx(2**0.5)
    assert len(results.read("out/results.csv")) == 5

    Path("out/jobs", rows.job[2], "demo.csv").unlink()
    capsys.readouterr()
    assert main(f"{command} --dry-run".split()) == 0
    assert capsys.readouterr().out == "1 to run, 4 finished before.\ndemo rate=-2.0 seed=2\n"


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupt_keeps_finished_jobs_and_leaves_no_process(how, demo, spawn, capsys):
    Path("hold-1").touch()
    command = f"sweep {demo} --grid seed=0,1 --out out --workers 2"
    sweep = spawn("rgpr", command)
    until(lambda: kernels(1) and statuses().get(0) == "finished")
    family = sweep.children(recursive=True)
    assert family
    sockets = [each for process in (sweep, *family) for each in process.net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
    assert main(command.split()) == 2
    assert "Another sweep is writing" in capsys.readouterr().err

    if how == signal.SIGINT:
        os.killpg(sweep.pid, how)  # as a terminal does
        output = sweep.communicate(timeout=60)[0]
        assert (sweep.returncode, "Traceback" in output) == (130, False)
        assert len(pd.read_csv("out/results.csv")) == 1
    else:
        sweep.kill()
    until(lambda: all(gone(process.pid) for process in family))
    assert statuses() == {0: "finished", 1: "waiting"}


@pytest.mark.slow
def test_a_cluster_finishes_the_job_of_a_killed_worker_and_drops_an_abandoned_one(demo, spawn):
    port, local = free_port(), "--host 127.0.0.1 --no-dashboard --dashboard-address 127.0.0.1:0"
    address = f"tcp://127.0.0.1:{port}"
    spawn("dask", f"scheduler --port {port} {local}")
    workers = [spawn("dask", f"worker {address} --nthreads 1 --no-nanny {local}") for _ in range(2)]
    until(lambda: answers(port))
    Path("hold-1").touch()
    sweep = spawn("rgpr", f"sweep {demo} --grid seed=0,1,2 --out out --scheduler {address}")
    (first,) = until(lambda: kernels(1))
    (victim,) = (worker for worker in workers if worker.pid == psutil.Process(first).ppid())
    victim.kill()
    until(lambda: gone(first))
    Path("hold-1").unlink()
    assert sweep.wait(120) == 0
    assert pd.read_csv("out/results.csv").seed.tolist() == [0, 1, 2]
    assert len(kernels(1)) == 2

    Path("hold-3").touch()
    sweep = spawn("rgpr", f"sweep {demo} --grid seed=3 --out out --scheduler {address}")
    until(lambda: kernels(3))
    sweep.terminate()
    until(lambda: all(map(gone, kernels())))
    assert sweep.wait(60) == 130


def test_an_unreachable_scheduler_is_named(demo, capsys):
    address = f"127.0.0.1:{free_port()}"
    assert main(["sweep", "demo", "--out", "out", "--scheduler", address]) == 2
    assert f"No Dask scheduler answers at {address}" in capsys.readouterr().err


@pytest.mark.slow
def test_two_jobs_that_need_one_network_train_it_once(add, monkeypatch, tmp_path):
    monkeypatch.setenv("RGPR_CACHE", str(tmp_path / "cache"))
    code = """
import pathlib, time, torch
from rgpr_lab.data import datasets
from rgpr_lab.networks import recipes
train = recipes._train
recipes._train = lambda *given: (pathlib.Path(f"trained-{seed}").touch(), train(*given))
pathlib.Path(f"ready-{seed}").touch()
while len(list(pathlib.Path().glob("ready-*"))) < 2: time.sleep(0.01)
recipes.trained(recipes.Recipe("mlp", 8, 30), datasets.blobs(0), torch.device("cpu"))
"""
    add("1_demo", code)
    assert main("sweep demo --grid seed=0,1 --workers 2 --timeout 120 --out out".split()) == 0
    assert len(list(tmp_path.glob("trained-*"))) == 1


def test_values_stay_text_in_paths_tables_and_pages(demo, tmp_path):
    names = ["<b>x</b>", "{x}", "../../up", "=1+1"]
    assert main(["sweep", "demo", "--grid", f"name={','.join(names)}", "--out", "a/{out}"]) == 0
    assert {path.parent.name for path in tmp_path.glob("a/**/demo-*")} == {"jobs"}
    assert not list(tmp_path.rglob("up*"))
    for table in ("results", "summary"):
        assert set(pd.read_csv(f"a/{{out}}/{table}.csv")["name"]) == {*names[:3], "'=1+1"}
    assert main(["report", "--from", "a/{out}"]) == 0
    pages = {path.stem: path.read_text(encoding="utf-8") for path in Path("report").glob("*.html")}
    assert len([name for name in pages if name.startswith("demo-")]) == 4
    assert all("&lt;b&gt;x" in pages[name] and "{x}" in pages[name] for name in ("jobs", "summary"))
    assert not any("<b>" in page for page in pages.values())


def test_a_foreign_or_newer_folder_is_left_alone(demo, capsys):
    Path("out").mkdir()
    Path("out/results.csv").write_text("mine")
    assert main(["sweep", "demo", "--out", "out"]) == 2
    Path("out/sweep.json").write_text(json.dumps({"format": "rgpr-sweep", "version": 99}))
    assert main(["sweep", "demo", "--out", "out"]) == 2
    errors = capsys.readouterr().err
    assert "choose another folder" in errors
    assert "upgrade rgpr" in errors
    assert Path("out/results.csv").read_text() == "mine"


@pytest.mark.slow
def test_a_job_whose_input_file_has_changed_runs_again_and_loses_nothing(demo, capsys):
    command = "sweep demo --grid name=a.txt,b.txt --out out --workers 2".split()
    for name in ("a.txt", "b.txt"):
        Path(name).write_text("first")
    assert main(command) == 0
    Path("a.txt").write_text("first")
    Path("b.txt").write_text("second")
    capsys.readouterr()
    assert main(command) == 0
    printed = capsys.readouterr()
    assert "1 to run, 1 finished before" in printed.out
    assert "b.txt has changed" in printed.err
    assert (len(kernels()), len(pd.read_csv("out/results.csv"))) == (3, 2)
    assert len(list(Path("out/superseded").glob("*/demo.csv"))) == 1


@pytest.mark.slow
def test_jobs_of_an_edited_notebook_or_another_release_never_join_new_ones(demo, add, monkeypatch):
    def swept(seeds):
        assert main(f"sweep {demo} --grid seed={seeds} --out out --workers 2".split()) == 0
        return pd.read_csv("out/results.csv").value.tolist()

    assert swept("1,2") == [0.5, 1]
    add("1_demo", JOB.replace("seed * rate", "seed * 100"))
    assert swept("1") == [100]
    monkeypatch.setattr(rgpr, "__version__", "99.0")
    assert (swept("1"), len(kernels())) == ([100], 3)
    assert (swept("3"), len(kernels())) == ([300], 4)
    kept = [results.read(path).value.item() for path in Path("out").glob("superseded/*/demo.csv")]
    assert sorted(kept) == [0.5, 1, 100]


def test_a_job_without_its_measurements_is_not_finished_and_an_edited_table_is_kept(demo, add):
    command = "sweep demo --grid seed=1 --out out".split()
    assert main(command) == 0
    (path,) = Path("out").glob("jobs/*/demo.csv")
    path.write_text(path.read_text().splitlines()[0])
    Path("out/summary.csv").write_text("my edits")
    assert main(command) == 0
    assert (len(kernels()), len(pd.read_csv("out/results.csv"))) == (2, 1)
    assert Path("out/superseded/tables-1/summary.csv").read_text() == "my edits"
    add("1_demo", "open(out + '/demo.csv', 'w').close()")
    assert main(command) == 1


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_saved_folder_is_reported_and_needs_no_job_again(version, tmp_path, capsys):
    original = SAVED / f"v{version}" / "sweep"
    folder = str(shutil.copytree(original, tmp_path / "sweep"))
    assert main(["sweep", "toy_regression", "--grid", "seed=0,1", "--out", folder]) == 0
    assert "0 to run, 2 finished before" in capsys.readouterr().out
    for name in ("results.csv", "summary.csv"):
        saved = pd.read_csv(original / name)
        pd.testing.assert_frame_equal(pd.read_csv(Path(folder, name))[saved.columns], saved)
    assert main(["report", "--from", folder, "--out", str(tmp_path / "report")]) == 0
    front, table = (
        (tmp_path / "report" / f"{name}.html").read_text("utf-8") for name in ("index", "summary")
    )
    assert "rests on 2 seeds" in front
    assert all(part in table for part in (r"\begin{tabular}", r"\ensuremath{\pm}", r"\bottomrule"))
