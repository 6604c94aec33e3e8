"""Taggers, segmenters and forecasters, whose outputs lie at many positions."""

import pytest
import torch
import transformers
from torch import nn

import rgpr
from rgpr_lab.experiments.benchmarks import peak_megabytes
from tests import zoo
from tests.decisions.simulation import identity_tagger
from tests.test_module import through_onnx


@pytest.mark.parametrize("level", [0.8, 0.9])
def test_levels_count_inputs_however_alike_and_however_many_their_positions_are(level):
    def inputs(count):  # the positions of one input nearly agree, and long inputs are easy
        sizes = torch.randint(1, 40, (count, 1))
        lead = 1 + (torch.randn(count, 1) + sizes / 10 + 0.1 * torch.randn(count, 39)) / 4
        labels = torch.where(torch.arange(39) < sizes, 0, -100)
        return torch.stack([lead, -lead], dim=2), labels

    def mean_share(flags, labels):
        return ((flags & (labels == 0)).sum(dim=1) / (labels == 0).sum(dim=1)).mean()

    model = rgpr.fit(identity_tagger(2), inputs(100)[0], inputs(100)[0])
    missed, rejected, naive = [], [], []
    for _ in range(400):
        held, (new, labels) = inputs(19), inputs(100)
        found, scores = model.calibrate(held).predict(new), model.predict(held[0]).probs[..., 0]
        missed.append(mean_share(~found.sets(level)[..., 0], labels))
        rejected.append(mean_share(found.p_value <= 1 - level, labels))
        least = scores[held[1] == 0].quantile(1 - level)
        naive.append(mean_share(found.probs[..., 0] < least, labels))
    for shares in (missed, rejected):
        assert 1 - level - 0.06 < torch.stack(shares).mean() <= 1 - level + 0.005
    assert torch.stack(naive).mean() > 1 - level + 0.05


def tagger():
    config = zoo.network("bert").config
    config.num_hidden_layers = 2
    return transformers.BertForTokenClassification(config).eval()


def texts(net, seed, length=zoo.LENGTH):
    x = zoo.inputs("bert", length, seed)
    drawn = torch.distributions.Categorical(logits=net(**zoo.inputs("bert", seed=seed)).logits / 2)
    torch.manual_seed(seed)
    return x | {"labels": nn.functional.pad(drawn.sample(), (0, length - zoo.LENGTH))}


def test_a_tagger_is_tempered_covered_and_untouched_by_padding(tmp_path):
    net = tagger()
    data = {n: [texts(net, seed, n) for seed in range(40)] for n in (9, 14)}
    model, padded = (rgpr.fit(net, each[:5], each[5:25]) for each in data.values())
    assert model.base.temperature == pytest.approx(2, rel=0.2)
    assert padded.base.temperature == pytest.approx(model.base.temperature, rel=1e-3)
    found = model.predict([data[9][30], data[14][30]])
    assert (found.probs.shape, found.sets().shape) == ((48, 14, 3),) * 2
    for column in (
        found.labels,
        found.novelty,
        found.p_value,
        found.mutual_information,
        found.by_tap["features"],
    ):
        assert column.shape == (48, 14)
    assert found.valid.equal(zoo.real(14).repeat(2, 1))
    torch.testing.assert_close(
        *(found[rows].probs[zoo.real(14)] for rows in (slice(24), slice(24, 48))), atol=1e-4, rtol=0
    )
    assert len(found.to_frame()) == found.valid.sum()
    assert rgpr.evaluate(model, data[14][25:]).scores["coverage at 90%"]["model"] == pytest.approx(
        0.9, abs=0.03
    )
    model.save(tmp_path / "model")
    loaded = rgpr.load(tmp_path / "model", net)
    assert loaded.predict(data[9][30]).sets().equal(model.predict(data[9][30]).sets())
    again = loaded.calibrate(data[14][30:]).predict(data[9][26])
    assert (again.p_value[again.valid] <= 0.2).double().mean().item() == pytest.approx(
        0.2, abs=0.12
    )


class Segmenter(nn.Module):
    """Its head runs at half of the image's size."""

    def __init__(self, classes=3):
        super().__init__()
        self.body, self.head = (
            nn.Sequential(nn.Conv2d(3, 8, 2, 2), nn.ReLU()),
            nn.Conv2d(8, classes, 1),
        )

    def forward(self, x):
        return {"out": nn.functional.interpolate(9 * self.head(self.body(x)), x.shape[2:])}


def scenes(net, rows, size=12):
    x = torch.rand(rows, 3, size, size + 4)
    logits = net(x)["out"].detach().movedim(1, -1)
    y = torch.distributions.Categorical(
        logits=logits if logits.shape[-1] > 1 else nn.functional.pad(logits, (1, 0))
    ).sample()
    return x, y.masked_fill(torch.rand(y.shape) < 0.2, 255).byte()


@pytest.mark.parametrize("classes", [1, 3, 12])  # twelve, as many as the image is high
def test_a_segmenter_finds_a_spoilt_patch_and_keeps_its_labels(classes, tmp_path):
    net = Segmenter(classes)
    model, (x, y) = (
        rgpr.fit(net, scenes(net, 60), scenes(net, 120), ignore_index=255),
        scenes(net, 99),
    )
    found, logits = model.predict((x, y)), net(x)["out"]
    assert found.labels.equal(logits.argmax(1) if classes > 1 else (logits[:, 0] > 0).long())
    covered = found.sets(0.9).gather(-1, y.long().clamp(max=max(1, classes - 1))[..., None])[..., 0]
    assert covered[y != 255].double().mean().item() == pytest.approx(0.91, abs=0.025)
    x[:, :, 4:8, 4:8] -= 2
    spoilt = model.predict(x)
    assert (
        rgpr.metrics.auroc(-spoilt.novelty[:, 8:].flatten(), -spoilt.novelty[:, 4:8, 4:8].flatten())
        > 0.95
    )
    assert (model.predict(1e6 * x).confidence - 1 / max(2, classes)).abs().max() < 1e-2
    assert model.predict(torch.rand(2, 3, 20, 6)).p_value.shape == (2, 20, 6)
    run = (
        through_onnx(model.module(), {"x": x[:3]}, tmp_path / "m.onnx")
        if classes == 3
        else model.module()
    )
    for name in ("probs", "p_value"):
        torch.testing.assert_close(
            torch.as_tensor(run(x=x)[name]).double(), getattr(spoilt, name), atol=2e-3, rtol=0
        )


def test_what_a_fit_keeps_does_not_grow_with_the_positions():
    net, peaks = Segmenter(), []
    for rows in (24, 192):
        x, y = scenes(net, rows, 60)
        batches = list(zip(x.split(4), y.split(4), strict=True))
        peaks.append(
            peak_megabytes(lambda b=batches: rgpr.fit(net, scenes(net, 4), b, ignore_index=255))
        )
    every_position = 168 * 60 * 64 * (8 + 3) * 4 / 1e6  # the further images' features and logits
    assert peaks[1] - peaks[0] < every_position / 3


def test_mistakes_with_positions_are_named():
    net = Segmenter()
    (x, y), validation = scenes(net, 30), scenes(net, 30)
    with pytest.raises(ValueError, match="from 0 to 2.*the first is 255"):
        rgpr.fit(net, (x, y), validation)
    with pytest.raises(ValueError, match=r"labels have the shape \(30, 6, 16\)"):
        rgpr.fit(net, (x, y[:, ::2]), validation, ignore_index=255)
    with pytest.raises(ValueError, match="many positions. Use rgpr.fit"):
        rgpr.LastLayerLaplace(net).fit((x, y))
    with pytest.raises(ValueError, match="only classification and regression"):
        rgpr.fit(net, x, validation[0], "multilabel")
    with pytest.raises(ValueError, match="ends in softmax"):
        rgpr.fit(nn.Sequential(nn.Conv2d(3, 3, 1), nn.Softmax(1)), x, validation[0])
    with pytest.raises(ValueError, match=r"no tune\(\): call rgpr.fit"):
        rgpr.fit(net, x, validation[0]).tune(validation)


def test_a_forecast_keeps_its_shape_and_each_step_has_its_own_interval():
    net = nn.Sequential(
        nn.Flatten(), nn.Linear(6, 9), nn.ReLU(), nn.Linear(9, 8), nn.Unflatten(1, (4, 2))
    )
    noise = torch.arange(1.0, 5)[:, None] * torch.tensor([0.1, 1.0])
    train, validation, (x, y) = (
        (x := torch.randn(3000, 3, 2), net(x).detach() + noise * torch.randn(3000, 4, 2))
        for _ in range(3)
    )
    model = rgpr.fit(net, train, validation, "regression")
    found = model.predict((x, y))
    lower, upper = found.interval(0.9)
    assert (((lower <= y) & (y <= upper)).double().mean(0) - 0.9).abs().max() < 0.035
    torch.testing.assert_close(found.noise_std, noise.double(), rtol=0.1, atol=0)
    assert found.p_value.shape == model.module()(x)["p_value"].shape == (3000, 4)
    assert found[:2].to_frame().loc[(1, 3), "upper_1"] == upper[1, 3, 1]
