"""An ordinary table: ids, dates, text and gaps."""

import datetime
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch

import rgpr
from rgpr_lab import profiles
from rgpr_lab.data.table import forecast, sheet
from rgpr_lab.data.table.dataset import OwnTable
from rgpr_lab.networks import recipes
from rgpr_lab.runner.cli import main

ROWS = 40
DAYS = [datetime.date(2020, 1, 1) + datetime.timedelta(5 * i) for i in range(ROWS)]


def houses(rows=ROWS):
    number = np.arange(rows)
    area = 50.5 + 37 * number % 90
    return pd.DataFrame(
        {
            "id": [f"{7 * i:04}" for i in number],
            "sold": [DAYS[i % ROWS] for i in number],
            "town": [["Ulm", "Köln", "ulm "][i % 3] for i in number],
            "area": np.where(number == 4, np.nan, area),
            "remark": [f"a fine house, number {i}" for i in number],
            "price": 1000.25 * area + 20_000 * (number % 3 == 1),
        }
    )


def expected():
    frame = houses()
    days = [(day - datetime.date(1970, 1, 1)).days for day in DAYS]
    area, cologne = frame.area.fillna(frame.area.median()), frame.town == "Köln"
    return np.column_stack([days, ~cologne, cologne, area, frame.area.isna(), frame.price])


def dated(form):
    return houses().assign(sold=[day.strftime(form) for day in DAYS])


SAVED = {
    "plain.csv": lambda path: houses().to_csv(path, index=False),
    "with an index.csv": lambda path: houses().to_csv(path, na_rep="N/A"),
    "german.csv": lambda path: dated("%d.%m.%Y").to_csv(
        path, index=False, sep=";", decimal=",", encoding="cp1252"
    ),
    "american.csv": lambda path: (
        dated("%m/%d/%Y")
        .assign(price=houses().price.map("${:,.3f}".format))
        .to_csv(path, index=False)
    ),
    "named months.csv": lambda path: dated("%d %b %Y").to_csv(path, index=False, sep="\t"),
    "title and total.csv": lambda path: path.write_text(
        f"Sales\n\n{houses().to_csv(index=False)}Total,,,,,9\nSource: a survey\n", "utf-8"
    ),
    "units.csv": lambda path: path.write_text(
        houses().to_csv(index=False).replace("\n", "\n,,,m²,,€\n", 1), "utf-8"
    ),
    "book.xlsx": lambda path: houses().to_excel(path, index=False, startrow=2, startcol=1),
}


@pytest.mark.parametrize("chunk", [30, 2**18])
@pytest.mark.parametrize("name", SAVED)
def test_each_way_of_saving_gives_the_same_inputs(name, chunk, tmp_path, monkeypatch):
    monkeypatch.setattr(sheet, "_CHUNK", chunk)
    SAVED[name](tmp_path / name)
    table = OwnTable(tmp_path / name)
    np.testing.assert_allclose(table.values, expected())
    said = str(table)
    for part in ("the target, since it is the last", "identifies", "2 categories", "1 empty cell"):
        assert part in said
    assert "Warning" not in said


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("area", "12o", "row 9, column 'area' holds '12o', where a number belongs"),
        ("area", "12 ft2", "row 9, column 'area' is in ft2"),
        ("price", "unknown", "row 9, column 'price' holds 'unknown'"),
        ("sold", "2020-02-31", "row 9, column 'sold' holds '2020-02-31', which is not a date"),
    ],
)
def test_a_mistake_is_named_and_refused_before_anything_runs(
    column, cell, message, tmp_path, capsys
):
    frame = houses().astype(object)
    frame.loc[7, column] = cell
    frame.to_csv(tmp_path / "a.csv", index=False)
    out = tmp_path / "out"
    assert main(["run", "uci_regression", "-p", "csv", f"{tmp_path}/a.csv", "--out", str(out)]) == 2
    assert message in capsys.readouterr().err
    assert not out.exists()


def test_what_is_ambiguous_or_no_regression_is_said(tmp_path):
    path = tmp_path / "a.csv"
    houses().assign(sold=[f"{i % 12 + 1}/{i % 5 + 1}/2020" for i in range(ROWS)]).to_csv(path)
    with pytest.raises(ValueError, match="day or the month first"):
        OwnTable(path)
    houses().assign(kind=np.arange(ROWS) % 3, rooms=["1", "2", "3", "3", "4+"] * 8).to_csv(path)
    table = str(OwnTable(path, "Kind"))
    assert "Warning: 'kind' has only 3 values" in table
    assert "4 categories" in table
    with pytest.raises(ValueError, match="target must be a number.*'Ulm'"):
        OwnTable(path, "town")


def test_new_rows_are_matched_by_name_and_keep_their_ids(tmp_path):
    houses().to_csv(tmp_path / "a.csv", index=False)
    table, new = OwnTable(tmp_path / "a.csv"), houses().drop(columns="price").iloc[3:6, ::-1]
    new.loc[5, ["town", "area"]] = "Bonn", 700
    new.to_excel(tmp_path / "b.xlsx", index=False)
    rows, inputs = table.new_rows(tmp_path / "b.xlsx"), expected()[:, :-1]
    standardized = (inputs - inputs.mean(axis=0)) / inputs.std(axis=0)
    standardized[:, [1, 2, 4]] = inputs[:, [1, 2, 4]]  # marks of 0 and 1 stay as they are
    np.testing.assert_allclose(rows.inputs[:2], standardized[3:5], atol=1e-5)
    assert rows.labels["id"].tolist() == ["0021", "0028", "0035"]
    far = "area is far outside the training range of 50.5 to 139.5."
    assert rows.notes == ["", "area is empty.", f"This town is not in the training rows. {far}"]
    new.drop(columns="area").to_csv(tmp_path / "b.csv")
    with pytest.raises(ValueError, match="b.csv: there is no column 'area'"):
        table.new_rows(tmp_path / "b.csv")


@pytest.mark.slow
def test_the_notebook_reports_first_on_the_table_and_predicts_a_second(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RGPR_CACHE", "cache")
    frame = houses(160)
    frame["price"] += np.random.RandomState(0).normal(0, 3000, 160)
    frame[:120].to_excel("a.xlsx", index=False)
    frame[120:].drop(columns="price").to_csv("b.csv", index=False)
    assert main("run uci_regression -p csv a.xlsx -p predict b.csv".split()) == 0
    printed = capsys.readouterr().err
    assert "prediction of price is typically off by" in printed
    found, truth = pd.read_csv("runs/predictions.csv"), frame.price[120:].to_numpy()
    assert f"{found.prediction[0]:,}" in printed
    assert (found.prediction % 100 == 0).all()
    assert np.sqrt(np.mean((found.prediction - truth) ** 2)) < 0.3 * truth.std()
    assert np.mean((found.lower_95 < truth) & (truth < found.upper_95)) >= 0.8


def test_a_price_with_grouped_thousands_is_no_decimal(tmp_path):
    prices = 248_200 + 1100 * np.arange(ROWS)
    frame = pd.DataFrame({"area": 3 * np.arange(ROWS), "price": map("${:,}".format, prices)})
    frame.to_csv(tmp_path / "a.csv", index=False)
    assert OwnTable(tmp_path / "a.csv").values[:, -1].tolist() == prices.tolist()


def test_a_wild_cell_is_left_out_by_name_and_a_short_table_is_refused(tmp_path, capsys):
    frame = houses()
    frame.loc[7, "area"] = -9999
    frame.to_csv(tmp_path / "a.csv", index=False)
    table = OwnTable(tmp_path / "a.csv")
    assert len(table.values) == ROWS - 1
    assert "row 9, column 'area' holds '-9999', which is far from all other values" in str(table)
    assert main(["run", "uci_regression", "-p", "csv", str(tmp_path / "a.csv")]) == 2
    assert "39 usable rows in the file a.csv, and at least 50" in capsys.readouterr().err


@pytest.mark.parametrize("seed", range(4))
def test_an_empty_cell_keeps_a_usable_interval_and_an_absurd_one_widens_it(
    seed, tmp_path, monkeypatch
):
    monkeypatch.setenv("RGPR_CACHE", str(tmp_path))
    frame = houses(80).drop(columns="sold")
    frame["price"] += np.random.RandomState(0).normal(0, 5000, 80)
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame[:3].assign(area=[90, np.nan, 700]).to_csv(tmp_path / "b.csv", index=False)
    own = OwnTable(tmp_path / "a.csv")
    data, new = own.split(seed), own.new_rows(tmp_path / "b.csv")
    network = recipes.trained(profiles.table_recipe(seed), data, torch.device("cpu"))
    model = rgpr.fit(network, data.train, data.validation, "regression", seed=seed)
    found = forecast.table(own, new, model, data)
    usual, empty, absurd = found.upper_95 - found.lower_95
    assert empty < 10 * usual < absurd


def test_reading_takes_a_small_multiple_of_the_files_size(tmp_path, monkeypatch):
    monkeypatch.setattr(sheet, "_CHUNK", 2**14)  # to the file, as the real one is to 50 MB
    path = tmp_path / "a.csv"
    pd.DataFrame(np.random.RandomState(0).rand(20_000, 20).round(5)).add_prefix("x").to_csv(path)
    tracemalloc.start()
    OwnTable(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * path.stat().st_size


def test_a_file_above_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "a.csv").open("wb") as stream:
        stream.truncate(501_000_000)
    with pytest.raises(ValueError, match="limit is 500 MB"):
        OwnTable(tmp_path / "a.csv")
