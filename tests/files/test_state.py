"""A model says when it has been overtaken, or is much worse than its network."""

import stat

import pandas as pd
import pytest
import torch
from torch import nn

import rgpr
from tests import cases


def test_fitting_again_says_that_it_undoes_the_tuning():
    train, validation = cases.data(), cases.data(seed=1)
    base = cases.fitted("kron").tune(validation)
    model = rgpr.RGPR(base).fit(train).tune(validation)
    with pytest.warns(UserWarning, match="undone RGPR's tuning"):
        model.fit(train)
    with pytest.warns(UserWarning, match="undone LastLayerLaplace's tuning"):
        base.fit(train)


def test_columns_are_matched_by_name_also_after_loading(tmp_path):
    (x, y), net = cases.data(), cases.network()
    frame = pd.DataFrame(x.numpy(), columns=list("abcd"))
    cases.extended("kron", net, train=(frame, y)).save(tmp_path / "model")
    model = rgpr.load(tmp_path / "model", net)
    cases.assert_same(model.predict(frame[list("dcab")]), model.predict(x), 1e-6)
    with pytest.raises(ValueError, match="'b'"):
        model.predict(frame.rename(columns={"b": "e"}))


def test_labels_in_another_order_are_noticed_and_logits_of_any_size_are_scaled():
    net, (x, y) = cases.network(), cases.data(seed=1, rows=3000)
    with pytest.raises(ValueError, match="worse than.*chance.*labels"):
        rgpr.TemperatureScaling(net).fit((x, (y + 1) % 3))
    usual = rgpr.TemperatureScaling(net).fit((x, y)).temperature
    with torch.no_grad():
        net[-1].weight *= 1e-3
        net[-1].bias *= 1e-3
    assert rgpr.TemperatureScaling(net).fit((x, y)).temperature == pytest.approx(
        usual / 1e3, rel=0.2
    )


@pytest.mark.parametrize("wrap", [nn.DataParallel, torch.compile])
def test_loading_sees_through_a_wrapper_on_either_side(wrap, tmp_path):
    net, x = cases.network(), cases.data()[0]
    for fitted_on, loaded_on in [(net, wrap(net)), (wrap(net), net)]:
        model = cases.extended("kron", fitted_on)
        model.save(tmp_path / "model")
        cases.assert_same(rgpr.load(tmp_path / "model", loaded_on).predict(x), model.predict(x))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_the_same_weights_in_another_precision_load_when_asked(dtype, tmp_path):
    model, x, path = cases.extended("kron"), cases.data()[0], tmp_path / "model"
    model.save(path)
    with pytest.raises(ValueError, match="any_precision=True"):
        rgpr.load(path, cases.network(dtype=dtype))
    loaded = rgpr.load(path, cases.network(dtype=dtype), any_precision=True)
    torch.testing.assert_close(loaded.predict(x).probs, model.predict(x).probs, atol=0.03, rtol=0)
    with pytest.raises(ValueError, match="other weights"):
        rgpr.load(path, cases.network(seed=1, dtype=dtype), any_precision=True)


def test_saving_again_keeps_the_mode_and_writes_through_a_link(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    cases.fitted("point").save(target)
    target.chmod(0o600)
    link.symlink_to(target)
    cases.fitted("kron").save(link)
    assert link.is_symlink()
    assert stat.S_IMODE(target.stat().st_mode) == 0o600
    assert isinstance(rgpr.load(target, cases.network()), rgpr.LastLayerLaplace)


def test_tuning_holds_one_batch_of_images_however_many_there_are():
    from rgpr_lab.experiments.benchmarks import peak_megabytes

    net = nn.Sequential(nn.Conv2d(3, 2, 8, 8), nn.ReLU(), nn.Flatten(), nn.Linear(32, 3))
    x, y = torch.rand(1280, 3, 32, 32), torch.arange(1280) % 3
    model = rgpr.RGPR(rgpr.PointEstimate(net), taps="whitened").fit(x)
    few, many = (peak_megabytes(lambda n=n: model.tune((x[:n], y[:n]))) for n in (256, 1280))
    assert many < 1.2 * few
