"""Progress bars. The delay before one appears is set to zero, so that nothing is timed."""

import contextlib
import io

import nbclient
import nbformat
import pytest

import rgpr
from rgpr import progress
from tests import cases


class Terminal(io.StringIO):
    def isatty(self):
        return True


def shown(call, stream=Terminal):
    with contextlib.redirect_stderr(stream()) as errors:
        call()
    return errors.getvalue()


@pytest.fixture(autouse=True)
def _at_once(monkeypatch):
    monkeypatch.delenv("TQDM_DISABLE")
    monkeypatch.setattr(progress, "DELAY", 0.0)
    yield
    rgpr.show_progress()


@pytest.mark.parametrize("name", cases.BASES)
def test_every_long_call_shows_bars_with_its_name(name):
    data = [cases.data(seed=seed) for seed in range(2)]
    base = cases.fitted(name)
    model = rgpr.RGPR(base)
    calls = [
        ("Fitting", lambda: cases.fitted(name, train=data)),
        ("Fitting", lambda: model.fit(data)),
        ("Tuning", lambda: model.tune(data)),
        ("Predicting", lambda: model.predict(data, batch_size=32)),
    ]
    if "Laplace" in type(base).__name__:
        calls.append(("Tuning", lambda: base.tune(data)))
    for label, call in calls:
        labels = {line.partition(":")[0] for line in shown(call).split("\r") if ":" in line}
        assert labels - {"Training"} == {label}


def test_the_bar_counts_batches():
    model = cases.fitted("kron")
    assert "0/3" in shown(lambda: model.predict(cases.data(), batch_size=32))


@pytest.mark.parametrize("way", ["function", "variable", "short call", "pipe"])
def test_there_is_no_bar_in_a_pipe_in_a_short_call_or_if_it_is_turned_off(way, monkeypatch):
    if way == "function":
        rgpr.show_progress(False)
    elif way == "variable":
        monkeypatch.setenv("TQDM_DISABLE", "1")
    elif way == "short call":
        monkeypatch.setattr(progress, "DELAY", 3600.0)
    stream = io.StringIO if way == "pipe" else Terminal
    assert not shown(lambda: cases.extended("swag").predict(cases.data(), batch_size=9), stream)


def test_in_jupyter_the_bar_is_a_widget():
    code = """import torch, rgpr
rgpr.progress.DELAY = 0
_ = rgpr.PointEstimate(torch.nn.Linear(2, 2)).predict(torch.ones(300, 2), batch_size=128)"""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    (output,) = nbclient.execute(notebook).cells[0].outputs
    assert "application/vnd.jupyter.widget-view+json" in output.data
    assert output.data["text/plain"].startswith("Predicting")


def test_a_loop_that_stops_early_leaves_no_red_bar(monkeypatch):
    from tqdm import notebook

    styles = []
    monkeypatch.setattr("tqdm.auto.tqdm", notebook.tqdm)
    monkeypatch.setattr(notebook.tqdm, "display", lambda _, *a, **k: styles.append(k))
    next(progress.counted(range(9), 9, "Fitting"))
    assert styles[-1].get("close")
    assert not any(each.get("bar_style") == "danger" for each in styles)
