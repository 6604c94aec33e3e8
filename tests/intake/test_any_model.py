"""Transformers, recurrent networks and networks with several inputs work as they come."""

import pytest
import torch
from torch import nn

import rgpr
from rgpr.kernels import dscs_diagonal
from tests import cases, zoo

pytestmark = [  # the networks are untrained
    pytest.mark.filterwarnings("ignore:.*nested tensors is in prototype"),
]
TAPS = ["raw", "standardized", "whitened", "radial"]
LAYERS = {
    "bert": [*(f"bert.encoder.layer.{i}" for i in (1, 3, 5, 7)), "features"],
    "gpt2": ["transformer.h.0", "transformer.h.1", "features"],
    "vit": ["input", *(f"blocks.{i}" for i in (1, 2, 4, 5)), "features"],
    "convnext": ["input", "stages.0", "stages.1", "stages.2", "features"],
    "swin": ["input", *(f"layers.{i}.blocks.{j}" for i in (0, 1) for j in (0, 1)), "features"],
    "gru": ["embedding", "features"],
    "signal": ["input", "features"],
    "encoder": ["input", "encoder.layers.0", "encoder.layers.1", "features"],
    "time first": ["input", "encoder.layers.0", "encoder.layers.1", "features"],
    "two inputs": ["input", "input:table", "features"],
}
NESTING = [name for name in cases.WITH_NETWORK if name not in ("bno", "rio", "full", "diag")]


@pytest.mark.parametrize("taps", TAPS)
@pytest.mark.parametrize("name", zoo.MODELS)
def test_the_means_are_the_networks_logits_and_a_saved_model_agrees(name, taps, tmp_path):
    net, x = zoo.network(name), zoo.inputs(name, seed=1)
    model = cases.extended("kron", net, train=zoo.labelled(name), taps=taps)
    prediction = model.tune(zoo.labelled(name, seed=2)).predict(x)
    assert model.layers == LAYERS[name]
    torch.testing.assert_close(prediction.mean, zoo.logits(net, x), rtol=1e-5, atol=1e-6)
    cases.assert_same(model.predict(x, batch_size=1), prediction, 1e-3)
    model.save(tmp_path / "model")
    cases.assert_same(rgpr.load(tmp_path / "model", net).predict(x), prediction)


@pytest.mark.parametrize("base", NESTING)
@pytest.mark.parametrize("name", zoo.PADDED)
def test_padding_changes_no_result_of_any_base(name, base):
    model = cases.extended(base, zoo.network(name), train=zoo.labelled(name))
    short, long = (model.predict(zoo.inputs(name, n, seed=1), samples=3) for n in (9, 14))
    cases.assert_same(long, short, 1e-4)
    alone = model.predict(zoo.inputs(name, 14, seed=1), samples=3, batch_size=11)
    cases.assert_same(alone, short, 1e-4)
    assert (short.residual_variance > 0).all()


@pytest.mark.parametrize("base", ["kron", "linearized"])
@pytest.mark.parametrize("taps", TAPS)
@pytest.mark.parametrize("name", zoo.PADDED)
def test_padding_changes_no_fit(name, taps, base):
    net, x = zoo.network(name), zoo.inputs(name, seed=1)
    first, second = (
        cases.extended(base, net, train=zoo.labelled(name, n), taps=taps) for n in (9, 14)
    )
    cases.assert_same(first.predict(x), second.predict(zoo.inputs(name, 12, seed=1)), 1e-3)


@pytest.mark.parametrize("base", cases.WITH_NETWORK)
@pytest.mark.parametrize("name", ["two inputs", "vit", "signal"])
def test_confidence_reaches_uniform_with_every_base(name, base):
    model = cases.extended(base, zoo.network(name), train=zoo.labelled(name), taps="whitened")
    for key in zoo.inputs(name):
        x = {k: 1e12 * v[:2] if k == key else v[:2] for k, v in zoo.inputs(name).items()}
        assert model.predict(x, samples=2).confidence.max() < 1 / 3 + 1e-3


def standardized_kernel(summaries, new):
    variance, mean = torch.var_mean(summaries, dim=0, correction=0)
    return dscs_diagonal((new - mean) / (variance + 0.01 * variance.mean()).sqrt()).double()


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_blocks_summary_is_each_channels_mean_and_deviation_over_the_real_tokens(side):
    def padded(seed):
        x = zoo.inputs("bert", seed=seed)
        return x if side == "right" else {key: value.flip(1) for key, value in x.items()}

    def summaries(x):
        h = net(**x, output_hidden_states=True).hidden_states[4].detach()
        rows = [row[mask.bool()] for row, mask in zip(h, x["attention_mask"], strict=True)]
        return torch.stack([torch.cat([r.mean(0), r.std(0, correction=0)]) for r in rows])

    net = zoo.network("bert")
    model = rgpr.RGPR(rgpr.PointEstimate(net), ["bert.encoder.layer.3"], 1.0).fit(padded(0))
    expected = standardized_kernel(summaries(padded(0)), summaries(padded(1)))
    torch.testing.assert_close(
        model.predict(padded(1)).residual_variance, expected, rtol=1e-3, atol=0
    )


@pytest.mark.parametrize(
    ("name", "layer", "channels", "positions"),
    [
        ("vit", "blocks.2", 12, (1,)),
        ("swin", "layers.0.blocks.1", 8, (1, 2)),  # 8 × 8 positions, so sizes alone cannot tell
        ("convnext", "stages.0.blocks.0.norm", 8, (1, 2)),
        ("convnext", "stages.0", 8, (2, 3)),
    ],
)
def test_whitening_finds_the_channels_wherever_they_are(name, layer, channels, positions):
    net, x, seen = zoo.network(name), zoo.inputs(name)["x"], []
    with net.get_submodule(layer).register_forward_hook(
        lambda *call: seen.append(call[2].detach())
    ):
        y = net(x).detach()
    summary = torch.cat([seen[0].mean(positions), seen[0].std(positions, correction=0)], dim=1)
    assert summary.shape[1] == 2 * channels

    class Flat(nn.Module):  # the same summary as a hidden layer, which has no axes to confuse
        def __init__(self):
            super().__init__()
            self.hidden = nn.Identity()

        def forward(self, h):
            return self.hidden(h)[:, :3]

    def residual(network, inputs, tap):
        base = rgpr.PointEstimate(network, "regression").fit((inputs, y))
        return rgpr.RGPR(base, [tap], 1.0, "whitened").fit(inputs).predict(inputs).residual_variance

    expected = residual(Flat(), summary, "hidden")
    torch.testing.assert_close(residual(net, x, layer), expected, rtol=2e-3, atol=0)


def test_a_head_at_every_position_has_the_laplace_of_the_picked_features():
    net, train = zoo.network("gpt2"), zoo.labelled("gpt2")
    x = zoo.inputs("gpt2")
    last = x["attention_mask"].sum(dim=1) - 1
    features = net.transformer(**x).last_hidden_state[torch.arange(zoo.ROWS), last].detach()
    expected = cases.fitted(
        "kron",
        nn.Sequential(nn.Identity(), nn.Dropout(0), Copy(), net.score),
        train=(features, train["labels"]),
    )
    cases.assert_same(
        cases.fitted("kron", net, train=train).predict(x), expected.predict(features), 1e-4
    )


class Copy(nn.Module):
    def forward(self, x):
        return x + 0


class Pooling(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.gru, self.head, self.pool = nn.GRU(4, 8), nn.Linear(8, 3), pool

    def forward(self, x):
        return self.pool(self.head(self.gru(x.transpose(0, 1))[0]))


def test_a_time_first_head_is_picked_too_and_a_pooled_one_is_refused():
    net, train = Pooling(lambda f: f[-1]), zoo.labelled("signal")
    features = net.gru(train["x"].transpose(0, 1))[0][-1].detach()
    expected = cases.fitted(
        "kron", nn.Sequential(Copy(), net.head), train=(features, train["labels"])
    )
    cases.assert_same(
        cases.fitted("kron", net, train=train).predict(train), expected.predict(features), 1e-4
    )
    with pytest.raises(ValueError, match="nothing after it but the choice of one position"):
        cases.fitted("kron", Pooling(lambda f: f.mean(0)), train=train)


class Listener(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv1d(1, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten()
        )
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.body(x[:, None]))


def small_cnn():
    return nn.Sequential(zoo.TwoInputs().eye, nn.Linear(4, 3))


@pytest.mark.parametrize("taps", TAPS)
@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (zoo.Signal, lambda n: (n, 4)),
        (Listener, lambda n: (n,)),
        (small_cnn, lambda n: (3, n, n + 1)),
    ],
)
def test_every_axis_but_the_rows_may_change_from_batch_to_batch(build, shape, taps):
    net = build().eval()
    train = [(torch.randn(12, *shape(n)), torch.arange(12) % 3) for n in (8, 11, 9)]
    model = cases.extended("kron", net, train=train, taps=taps).tune(train)
    new = [torch.randn(12, *shape(n)) for n in (7, 20, 8)]
    expected = torch.cat([zoo.logits(lambda x: net(x), {"x": x}) for x in new])
    torch.testing.assert_close(model.predict(new).mean, expected)
    assert model.predict(1e12 * new[1]).confidence.max() < 1 / 3 + 1e-3


def test_a_sequence_fitted_at_one_length_is_summarised_at_another():
    x, new = zoo.inputs("signal")["x"], torch.randn(5, 13, 4)
    model = rgpr.RGPR(rgpr.PointEstimate(zoo.network("signal")), ["input"], 1.0).fit(x)
    units = x.flatten(0, 1).std(0, correction=0).repeat(2)
    summaries = (torch.cat([h.mean(1), h.std(1, correction=0)], dim=1) / units for h in (x, new))
    actual = model.predict(new).residual_variance
    torch.testing.assert_close(actual, standardized_kernel(*summaries), rtol=1e-4, atol=0)


def test_token_ids_are_never_tapped():
    with pytest.raises(ValueError, match="'input' holds token ids"):
        rgpr.RGPR(rgpr.PointEstimate(zoo.network("bert")), ["input"]).fit(zoo.inputs("bert"))


def test_padding_that_the_network_finds_by_its_id_is_left_out():
    net, train = zoo.network("gpt2"), zoo.labelled("gpt2")
    model = cases.extended("kron", net, train=(train["input_ids"], train["labels"]))
    short, long = (model.predict(zoo.inputs("gpt2", n, seed=1)["input_ids"]) for n in (9, 14))
    cases.assert_same(long, short, 1e-4)


@pytest.mark.parametrize(
    ("base", "message"), [("bno", "token ids and masks have none"), ("svgp", "which of the keys")]
)
def test_a_gp_on_the_inputs_refuses_text(base, message):
    with pytest.raises((TypeError, ValueError), match=message):
        cases.fitted(base, zoo.network("bert"), train=zoo.labelled("bert"))
