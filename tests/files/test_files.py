import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

import rgpr
from rgpr_lab.networks.architectures import mlp
from tests import cases
from tests.recorded.calls import observed
from tests.recorded.comparing import assert_as_recorded
from tests.saved import archive, calibrated, decisions, shapes

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(("name", "likelihood"), cases.EVERY)
def test_a_loaded_model_predicts_and_tunes_identically(name, likelihood, tmp_path):
    model, (x, y) = cases.extended(name, None, likelihood), cases.data(likelihood, seed=1)
    for each in (model.base, model):
        each.save(tmp_path / "model")
        loaded = rgpr.load(tmp_path / "model", cases.networks(name, None, likelihood))
        assert type(loaded) is type(each)
        cases.assert_same(loaded.predict(x, "mc"), each.predict(x, "mc"))
    assert loaded.layers == model.layers
    cases.assert_same(loaded.tune((x, y)).predict(x), model.tune((x, y)).predict(x))


@pytest.mark.parametrize("classes", [6, 17])
@pytest.mark.parametrize("name", ["kron", "linearized", "sampled"])
def test_wide_layers_predict_identically_too(name, classes, tmp_path):
    # Large products take other routes, and their rounding depends on the layout in memory.
    net, x = mlp(4, 512, classes), torch.randn(32, 4)
    model = cases.extended(name, net, train=(x, torch.arange(32) % classes), taps="whitened")
    expected = model.predict(x)
    model.save(tmp_path / "model")
    for twin in (rgpr.load(tmp_path / "model", net), copy.deepcopy(model)):
        cases.assert_same(twin.predict(x), expected)


def test_there_are_samples_of_the_version_that_is_written(path):
    with safetensors.safe_open(path, "pt") as file:
        assert file.metadata()["version"] == str(archive.VERSION)


def test_predictions_are_identical_in_a_new_process(tmp_path):
    archive.write(tmp_path)
    code = f"from tests.saved import archive; archive.check({str(tmp_path)!r}, tolerance=0.0)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


@pytest.mark.parametrize("version", range(1, archive.VERSION + 1))
def test_files_of_every_format_version_still_load(version):
    assert archive.check(ROOT / "tests" / "saved" / f"v{version}", 1e-4) == len(cases.BASES)


@pytest.mark.parametrize("name", shapes.CASES)
@pytest.mark.parametrize("version", range(1, archive.VERSION + 1))
def test_files_on_other_shapes_of_input_keep_their_predictions(version, name):
    model, expected = shapes.read(ROOT / "tests" / "saved" / f"v{version}" / "shapes", name)
    prediction = model.predict(expected["x"])
    torch.testing.assert_close(prediction.mean, expected["mean"], rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(prediction.variance, expected["variance"], rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("version", "name"),
    [
        (version, name)
        for name in calibrated.CASES
        for version in range(3 if name in calibrated.SINCE_3 else 2, archive.VERSION + 1)
    ],
)
def test_calibrated_files_keep_their_decisions_also_when_saved_again(version, name, tmp_path):
    model, network, x, expected = calibrated.read(ROOT / f"tests/saved/v{version}/calibrated", name)
    model.save(tmp_path / "again")
    for each in (model, rgpr.load(tmp_path / "again", network)):
        torch.testing.assert_close(calibrated.answers(each, x), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", decisions.NAMES)
@pytest.mark.parametrize("version", range(3, archive.VERSION + 1))
def test_files_keep_accept_drift_and_all_other_outputs(version, name, tmp_path):
    model, problem, expected = decisions.read(ROOT / f"tests/saved/v{version}/decisions", name)
    model.save(tmp_path / "again")
    for each in (model, rgpr.load(tmp_path / "again", problem.network)):
        assert_as_recorded(observed(each, problem.test), expected)


@pytest.mark.parametrize("name", cases.BASES)
@pytest.mark.parametrize("taps", ["standardized", "whitened", "radial"])
def test_a_file_holds_no_training_rows(name, taps, tmp_path):
    x, y = cases.data()
    x, y = torch.cat([x, x[:1].repeat(200, 1)]), torch.cat([y, y[:1].repeat(200)])
    x = (x - x.mean(dim=0)) / x.std(dim=0, correction=0)  # so that no change of units hides one
    cases.extended(name, train=(x, y), taps=taps).save(tmp_path / "model")
    assert nearest_stored(x, tmp_path / "model") > 0.02


def nearest_stored(rows, path):
    stored = safetensors.torch.load_file(path).values()
    alike = [t.reshape(-1, rows.shape[1]) for t in stored if t.shape[-1:] == rows.shape[1:]]
    return torch.cdist(rows.double(), torch.cat(alike).double()).min()


def test_a_model_that_would_give_its_rows_away_is_not_saved(tmp_path):
    model = rgpr.RGPR(cases.fitted("point")).fit(cases.data(rows=1)[0].repeat(50, 1))
    with pytest.raises(ValueError, match="fewer than 5 distinct rows"):
        model.save(tmp_path / "model")
    older = rgpr.load(ROOT / "tests" / "saved" / "v2" / "svgp.safetensors")
    with pytest.raises(ValueError, match="earlier release.*Fit it again"):
        older.save(tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_only_a_saved_model_or_an_empty_file_is_replaced(tmp_path):
    model, path = cases.fitted("kron"), tmp_path / "model.safetensors"
    for content in (safetensors.torch.save(model.network.state_dict()), b"my notes"):
        path.write_bytes(content)
        with pytest.raises(FileExistsError, match="model.safetensors would be overwritten"):
            model.save(path)
        assert path.read_bytes() == content
    for content in (b"", (ROOT / "tests" / "saved" / "v1" / "swag.safetensors").read_bytes()):
        path.write_bytes(content)
        model.save(path)
        assert type(rgpr.load(path, model.network)) is rgpr.LastLayerLaplace


@pytest.fixture
def path(tmp_path):
    cases.extended("kron").save(tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def test_other_weights_are_refused(path):
    net = cases.network()
    net[1].running_mean[0] += 1e-3
    with pytest.raises(ValueError, match="other weights"):
        rgpr.load(path, net)
    with pytest.raises(ValueError, match=r"1 network\(s\), but 0 were given"):
        rgpr.load(path)


def test_a_truncated_or_altered_file_is_refused(path):
    whole = path.read_bytes()
    flipped = whole[:-3] + bytes([whole[-3] ^ 1]) + whole[-2:]
    for content in (
        b"",
        whole[:5],
        whole[:200],
        whole[:-1],
        flipped,
        whole.replace(b"kron", b"diag"),
    ):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="truncated, damaged"):
            rgpr.load(path, cases.network())


def test_a_newer_version_and_a_foreign_file_are_refused(path):
    newer = {
        "format": "rgpr-model",
        "version": str(archive.VERSION + 1),
        "description": json.dumps({}),
    }
    for metadata, message in [(newer, "upgrade rgpr"), (None, "not a model saved by rgpr")]:
        safetensors.torch.save_file({"weight": torch.ones(1)}, path, metadata)
        with pytest.raises(ValueError, match=message):
            rgpr.load(path, cases.network())


def test_a_failed_save_keeps_the_old_file(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        cases.extended("diag").save(path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])
