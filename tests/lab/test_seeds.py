"""Several seeds of one setting: keeping them in one file, and showing their mean and spread."""

import json

import pytest

from rgpr_lab import keep, results
from rgpr_lab.claims.measured import Measured
from rgpr_lab.display import page, tables
from rgpr_lab.experiments import environment
from rgpr_lab.runner.cli import main


@pytest.fixture
def made(tmp_path, monkeypatch):
    monkeypatch.setattr(environment, "NOTEBOOKS", tmp_path)

    def made(seed, values, profile="cpu", dataset="svhn", **more):
        more |= {"profile": profile, "device": "cpu", "seed": seed, "dataset": dataset}
        run = results.Run("far_away", str(tmp_path / "runs"), **more)
        for method, each in values.items():
            for x, value in enumerate(each):
                run.record("Table 1", method, x=x, MMC=value)
        return results.read(run.path)

    return made


def test_seeds_share_a_file_and_a_repeated_one_replaces_its_rows(made):
    keep.keep(made(1000, {"LLL": [0.1]}, methods="LLL", architecture="resnet18"))
    keep.keep(made(0, {"LLL": [0.2], "KFL": [0.3]}))
    path = keep.keep(made(0, {"LLL": [0.4]}))
    assert keep.keep(made(0, {"LLL": [0.5]}, dataset="mnist")) != path
    rows = results.read(path)
    assert [json.loads(text)["seed"] for text in rows.parameters] == [0, 1000]
    assert rows.value.tolist() == [0.4, 0.1]


def test_a_partial_run_replaces_only_what_it_measured_and_is_no_further_seed(made):
    keep.keep(made(0, {"LLL": [0.1, 0.2], "KFL": [0.3]}))
    keep.keep(made(1000, {"LLL": [0.4]}))
    rows = results.read(keep.keep(made(0, {"LLL": [0.5]}, methods="LLL"), partial=True))
    assert rows.value.tolist() == [0.2, 0.3, 0.5, 0.4]
    assert [json.loads(text).get("methods") for text in rows.parameters].count("LLL") == 1
    run = Measured(rows)
    run.by("method", "Table 1", "MMC")
    assert (len(run.seeds), run.seed_counts) == (2, (1, 2))


@pytest.mark.parametrize(
    ("given", "remedy"),
    [({"profile": "quick"}, "profile cpu"), ({"own_network": "a.py:f"}, "without own_network")],
)
def test_a_run_that_is_no_evidence_is_not_kept(made, given, remedy):
    with pytest.raises(ValueError, match=remedy):
        keep.keep(made(0, {"LLL": [0.1]}, **given))
    assert not results.recorded("far_away")


def test_a_table_has_the_standard_error_of_each_seeds_own_mean(made, monkeypatch):
    keep.keep(made(0, {"LLL": [0.0, 0.2], "KFL": [0.5, 0.7]}))
    keep.keep(made(1, {"LLL": [0.4, 0.0]}))
    keep.keep(made(2, {"LLL": [0.6, 0.6]}))
    (rows,) = results.recorded("far_away")
    shown = []
    monkeypatch.setattr(page, "show", lambda html, text: shown.append(text))
    tables.show(tables.means(rows, "x"), ["method"], ["metric"])
    lll, kfl = (line.split() for line in shown[0].splitlines()[-2:])
    assert lll == ["LLL", "30.0", "±", "15.3"]  # 0.1, 0.2 and 0.6 have a deviation of 0.265
    assert kfl == ["KFL", "60.0"]
    assert tables.wide(rows, ["method"], ["x"]).loc["LLL", 0] == pytest.approx(1 / 3)


def test_the_command_keeps_a_run_and_refuses_a_quick_one(made, tmp_path, capsys):
    made(0, {"LLL": [0.1]})
    assert main(["keep", str(tmp_path / "runs" / "far_away.csv")]) == 0
    assert results.read(capsys.readouterr().out.strip()).value.tolist() == [0.1]
    made(0, {"LLL": [0.2]}, profile="quick")
    assert main(["keep", str(tmp_path / "runs" / "far_away.csv")]) == 2
    assert "need -p profile cpu" in capsys.readouterr().err
