"""Progress bars. The delay before one appears is set to zero, so that nothing is timed."""

import nbclient
import nbformat
import pytest

import rgpr
from rgpr._core import progress
from tests import cases


@pytest.fixture(autouse=True)
def _at_once(monkeypatch):
    monkeypatch.delenv("TQDM_DISABLE")
    monkeypatch.setattr(progress, "DELAY", 0.0)
    yield
    rgpr.show_progress()


@pytest.mark.parametrize("name", cases.BASES)
def test_every_long_call_shows_one_bar_with_its_name(name, capsys):
    data = [cases.data(seed=seed) for seed in range(2)]
    base = cases.fitted(name)
    model, kind = rgpr.RGPR(base), type(base).__name__
    calls = {
        f"Fitting {kind}": lambda: cases.fitted(name),
        "Fitting RGPR": lambda: model.fit(data),
        "Tuning RGPR": lambda: model.tune(data),
        "Predicting": lambda: model.predict(data, batch_size=32),
    }
    if "Laplace" in kind:
        calls[f"Tuning {kind}"] = lambda: base.tune(data)
    for label, call in calls.items():
        capsys.readouterr()
        call()
        out, err = capsys.readouterr()
        assert not out
        assert {line.partition(":")[0] for line in err.split("\r") if line.strip()} == {label}


def test_the_bar_counts_batches(capsys):
    cases.fitted("kron").predict(cases.data(), batch_size=32)
    assert "0/3" in capsys.readouterr().err


@pytest.mark.parametrize("way", ["function", "variable", "short call"])
def test_there_is_no_bar_if_it_is_turned_off_or_the_call_is_short(way, monkeypatch, capsys):
    if way == "function":
        rgpr.show_progress(False)
    elif way == "variable":
        monkeypatch.setenv("TQDM_DISABLE", "1")
    else:
        monkeypatch.setattr(progress, "DELAY", 3600.0)
    cases.extended("swag").predict(cases.data())
    assert capsys.readouterr() == ("", "")


def test_in_jupyter_the_bar_is_a_widget():
    code = """import torch, rgpr
rgpr._core.progress.DELAY = 0
_ = rgpr.PointEstimate(torch.nn.Linear(2, 2)).predict(torch.ones(300, 2))"""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    (output,) = nbclient.execute(notebook).cells[0].outputs
    assert "application/vnd.jupyter.widget-view+json" in output.data
    assert output.data["text/plain"].startswith("Predicting")


def test_the_rate_counts_the_time_between_two_items_and_not_between_two_ticks(monkeypatch, capsys):
    now = [0.0]
    monkeypatch.setattr("tqdm.std.time", lambda: now[0])
    with progress.Task("Training"):
        for _ in progress.counted(range(3), 3, "epoch"):
            for _ in range(10):
                progress.tick()
                now[0] += 1
    assert "10.00s/epoch" in capsys.readouterr().err.split("3/3")[1]
