import json

import pandas as pd
import pytest

from rgpr.paper import claims, results
from rgpr.paper.claims.verdicts import settings
from rgpr.runner.notebooks.catalogue import notebooks


def run(profile="cpu", seed=0, deeper=0.31):
    """Fig. 3 of the poster, whose rule lets a deeper GP err 2 points more than one layer."""
    parameters = json.dumps({"profile": profile, "seed": seed, "dataset": "cifar10"})
    shared = {"notebook": "deep_gp_and_sorf", "experiment": "Fig. 3", "metric": "ERR"}
    shared |= {"parameters": parameters, "data": "some data", "network": "a network"}
    return pd.DataFrame(shared | {"x": [1.0, 2.0], "value": [0.3, deeper]})


def outcome(*runs):
    rows = claims.scoreboard(runs, "deep_gp_and_sorf").set_index("item")
    assert set(rows.drop("Fig. 3").verdict) == {"not run"}
    return rows.loc["Fig. 3"]


@pytest.mark.parametrize(
    ("runs", "verdict"),
    [
        ([], "not run"),
        ([run()], "reproduced"),
        ([run(deeper=0.33)], "differs"),
        ([run("quick")], "not comparable"),
        ([run("quick"), run("paper", deeper=0.4), run("cpu")], "differs"),
    ],
)
def test_a_verdict_follows_the_rule_on_the_largest_run_and_never_rewards_a_stand_in(runs, verdict):
    assert outcome(*runs).verdict == verdict


def test_seeds_are_averaged_before_the_rule_is_applied():
    found = outcome(*settings(pd.concat([run(deeper=0.33), run(seed=1, deeper=0.29)])))
    assert found.verdict == "reproduced"
    assert found.ours.split() == "ERR: depth 1 30.0 %, depth 2 31.0 %".split()
    assert found.scale == "cpu profile; some data; a network; mean of 2 seeds"


@pytest.fixture(scope="module")
def recorded():
    return [run for name in notebooks() for run in results.recorded(name)]


def test_only_lsun_and_the_paper_panels_lack_a_recorded_run(recorded):
    rows = claims.scoreboard(recorded)
    toys = rows.notebook.isin(["kernel", "toy_classification", "toy_regression"])
    absent = rows[(rows.verdict == "not run") & ~toys & ~rows["item"].str.contains("LSUN")]
    assert absent[["item", "case"]].to_numpy().tolist() == [
        ["Fig. 1", "CIFAR-10, shallow"],
        ["Fig. 1", "CIFAR-100, deep"],
    ]


def test_measurements_that_are_not_numbers_satisfy_no_rule(recorded):
    rows = claims.scoreboard([run.assign(value=float("nan")) for run in recorded])
    assert not rows.verdict.isin(["reproduced", "met"]).any()
