"""An interval holds the truth also for a row of which something is not known."""

import numpy as np
import pandas as pd
import pytest
import torch

import rgpr
from rgpr_lab import profiles
from rgpr_lab.data.table import forecast
from rgpr_lab.data.table.dataset import OwnTable
from rgpr_lab.networks import recipes


def flats(rows, towns, random):
    """Each town has its own effect on the price."""
    frame = pd.DataFrame({"area": random.uniform(40, 200, rows)})
    frame["town"] = [f"town {name}" for name in np.resize(towns, rows)]
    effects = {town: random.normal(0, 80) for town in frame.town.unique()}
    return frame.assign(price=3 * frame.area + frame.town.map(effects) + random.normal(0, 12, rows))


def coverage_and_width(known, new, folder):
    known.to_csv(folder / "known.csv", index=False)
    new.drop(columns="price").to_csv(folder / "new.csv", index=False)
    own = OwnTable(folder / "known.csv")
    data = own.split(0)
    network = recipes.trained(profiles.table_recipe(0), data, torch.device("cpu"))
    model = rgpr.fit(network, data.train, data.validation, "regression")
    found = forecast.table(own, own.new_rows(folder / "new.csv"), model, data)
    covered = (found.lower_95 <= new.price.to_numpy()) & (new.price.to_numpy() <= found.upper_95)
    return covered.mean(), (found.upper_95 - found.lower_95).median()


@pytest.fixture(autouse=True)
def _cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RGPR_CACHE", str(tmp_path))


@pytest.mark.parametrize("gaps", [0, 2, 100], ids="{} gaps in training".format)
def test_a_row_without_a_number_is_covered(gaps, tmp_path):
    frame = flats(700, [*"abcde"], np.random.default_rng(0))
    known, new = frame[:400].assign(area=frame.area[gaps:400]), frame[400:]
    _, usual = coverage_and_width(known, new, tmp_path)
    coverage, width = coverage_and_width(known, new.assign(area=np.nan), tmp_path)
    assert coverage > 0.88
    assert 3 * usual < width < 1.5 * np.ptp(known.price)


def test_rows_of_new_categories_are_covered(tmp_path):
    random = np.random.default_rng(0)
    known, new = flats(400, [*"abcde"], random), flats(300, range(300), random)
    coverage, width = coverage_and_width(known, new, tmp_path)
    assert coverage > 0.88
    assert width < 2 * np.ptp(known.price)


def test_copies_of_a_row_fall_into_one_part_of_the_split(tmp_path):
    frame = flats(100, [*"abcde"], np.random.default_rng(0))
    pd.concat([frame] * 3).sample(frac=1, random_state=0).to_csv(tmp_path / "a.csv", index=False)
    data = OwnTable(tmp_path / "a.csv").split(0)
    assert [len(y.unique()) for _, y in (data.train, data.validation, data.test)] == [43, 37, 20]
