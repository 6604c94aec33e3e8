import json
import math

import pandas as pd
import pytest

from rgpr_lab import results
from rgpr_lab.experiments import environment, results_file
from rgpr_lab.runner.notebooks.catalogue import notebooks


@pytest.fixture
def run(tmp_path):
    run = results.Run("demo", str(tmp_path), profile="quick", device="cpu", seed=3, note="σ², 1")
    run.using("some data", "a network", "0123e45")
    run.record("Table 1", "NA", "alone", x=1e30, MMC=1 / 3, NLL=math.inf)
    run.record("Table 1", "LLL", gap=math.nan)
    return run


def test_the_file_holds_one_exact_row_per_measurement_with_its_origin(run):
    rows = results.read(run.path)
    pd.testing.assert_frame_equal(rows, run.results.drop(columns="origin"), check_exact=True)
    assert rows.metric.tolist() == ["MMC", "NLL", "gap"]
    first = rows.iloc[0]
    assert json.loads(first.parameters) == {
        "profile": "quick",
        "seed": 3,
        "device": "cpu",
        "note": "σ², 1",
    }
    assert (first.format_version, first.data_fingerprint) == (1, "0123e45")
    assert "torch=" in first.versions
    assert first.device.startswith("cpu")
    assert pd.Timestamp(first.time).tzname() == "UTC"


def test_a_newer_or_foreign_file_is_refused(run):
    run.results.assign(format_version=results_file.VERSION + 1).to_csv(run.path, index=False)
    with pytest.raises(ValueError, match="upgrade rgpr"):
        results.read(run.path)
    run.results.to_csv(run.path, index=False, sep=";")
    with pytest.raises(ValueError, match="not a results file"):
        results.read(run.path)


@pytest.mark.parametrize("text", ["=1+1", "@SUM(A1)", "-2+3", "+x", "'quoted'", "'=1"])
def test_text_is_no_formula_in_the_file_and_comes_back_as_it_was(run, text):
    run.record("Table 1", text, gap=-1.5)
    raw = pd.read_csv(run.path).iloc[-1]
    assert (raw.method, raw.value) == (f"'{text}", -1.5)
    assert results.read(run.path).method.iloc[-1] == text


def test_recorded_runs_are_of_the_cpu_profile():
    paths = list((environment.NOTEBOOKS / "results").glob("*.csv"))
    assert paths
    for path in paths:
        rows = results.read(path)
        assert {json.loads(text)["profile"] for text in rows.parameters} == {"cpu"}
        assert set(rows.notebook) == {path.stem.partition("-")[0]} <= set(notebooks())


@pytest.mark.parametrize("version", range(1, results_file.VERSION + 1))
def test_a_file_of_every_version_still_opens(version):
    rows = results.read(environment.NOTEBOOKS.parent / f"tests/saved/v{version}/results.csv")
    assert rows.notebook.nunique() == rows.parameters.nunique() == 1
    assert (rows.loc[0, "metric"], len(rows)) == ("std", 2)
    assert rows.loc[0, "value"] == pytest.approx(0.03, abs=0.005)


def test_a_measurement_made_again_replaces_the_first(run):
    run.record("Table 1", "LLL", gap=2.0)
    run.record("Table 1", "LLL", x=1, gap=3.0)
    assert results.read(run.path).query("metric == 'gap'").value.tolist() == [2, 3]


def test_the_command_of_every_recorded_run_still_exists():
    runs = [(each, rows) for each in notebooks().values() for rows in results.recorded(each.name)]
    assert len(runs) == len(list((environment.NOTEBOOKS / "results").glob("*.csv"))) > 0
    for notebook, rows in runs:
        for values in map(json.loads, set(rows.parameters)):
            typed = {name: str(value) for name, value in values.items()}
            assert notebook.parse(typed, here=False) == values


def test_a_compact_file_reads_as_the_whole_one(run, tmp_path):
    run.using("other data", "a network")  # with no fingerprint, which must not be inherited
    run.record("Table 2", "=LLL", MMC=0.5, NLL=1.0)
    whole, path = results.read(run.path), tmp_path / "compact.csv"
    results_file.write_compact(path, whole)
    assert path.read_text(encoding="utf-8").count("python=") == 2
    pd.testing.assert_frame_equal(results.read(path), whole, check_exact=True)

    pd.read_csv(path)[1:].to_csv(path, index=False)
    with pytest.raises(ValueError, match="first row names no notebook"):
        results.read(path)


def test_a_mean_over_splits_joins_their_different_data():
    rows = results.recorded("uci_regression")[0].query("metric == 'std in' and variant == 'alone'")
    rows = rows.query("experiment == 'Table 4'")
    assert rows.data_fingerprint.nunique() == 20
    means = results.means(rows, "x").set_index("method").value
    assert means.to_dict() == pytest.approx(rows.groupby("method").value.mean().to_dict())
    assert means.index.is_unique
