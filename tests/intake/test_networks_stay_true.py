"""A network is measured on valid rows alone, and is known again when it is loaded or shared."""

import weakref

import pytest
import safetensors.torch
import torch
from torch import nn

import rgpr
from tests import cases


def halves(x, y):
    return (x[:300], y[:300]), (x[300:], y[300:])


class Towns(nn.Module):
    """Its first column is a code, and a second input holds dummies."""

    def __init__(self, seen):
        super().__init__()
        self.note = lambda x: seen.append(x.clone())
        self.town, self.head = nn.Embedding(7, 4), nn.Linear(13, 3)

    def forward(self, x, dummies):
        self.note(x)
        return self.head(torch.cat([self.town(x[:, 0].long()), x[:, 1:], dummies], dim=1).relu())


def test_a_column_gets_only_its_own_values_in_fit_save_and_load(tmp_path):
    x = torch.cat([torch.randint(7, (600, 1)).float(), torch.randn(600, 5)], dim=1)
    seen, dummies = [], torch.randint(2, (600, 4)).float()
    net = Towns(seen)
    y = net(x, dummies).argmax(dim=1)
    data = [((x[rows], dummies[rows]), y[rows]) for rows in torch.arange(600).chunk(2)]
    rgpr.fit(net, *data).save(tmp_path / "model")
    rgpr.load(tmp_path / "model", net)
    given = torch.cat(seen)
    assert len(given) > 1200
    assert all(torch.isin(new, own).all() for new, own in zip(given.T, x.T, strict=True))


@pytest.mark.parametrize("batch_size", [1, 128])
def test_the_stored_probe_is_no_ones_row(batch_size, tmp_path):
    x = torch.arange(60.0)[:, None] * torch.arange(1, 8) / 100  # Each quartile is one whole row.
    batches = [(rows, torch.zeros(len(rows)).long()) for rows in x.split(batch_size)]
    rgpr.PointEstimate(nn.Linear(7, 2)).fit(batches).save(tmp_path / "model")
    stored = safetensors.torch.load_file(tmp_path / "model").values()
    (probe,) = (each for each in stored if each.shape[1:] == (7,))
    assert not (probe[:, None] == x).all(dim=2).any()


class Meter(nn.Sequential):
    """Standardises each window of readings near five million."""

    backwards = False

    def forward(self, x):
        x = (x - 5e6) / 3e5
        x = x - sum((x.flip(1) if self.backwards else x).split(1, dim=1)) / x.shape[1]
        return super().forward(x / (x.std(dim=1, keepdim=True) + 1e-8))


def test_load_allows_other_rounding_but_not_another_activation(tmp_path):
    net, x = Meter(nn.Linear(48, 32), nn.ReLU(), nn.Linear(32, 3)), 5e6 + 3e5 * torch.randn(600, 48)
    model = rgpr.fit(net, *halves(x, net(x).argmax(dim=1)))
    model.save(tmp_path / "model")
    net.backwards = True
    cases.assert_same(rgpr.load(tmp_path / "model", net).predict(x), model.predict(x), 1e-2)
    net[1] = nn.Tanh()
    with pytest.raises(ValueError, match="other outputs"):
        rgpr.load(tmp_path / "model", net)


def test_another_dropout_rate_is_refused_only_where_it_matters(tmp_path):
    net = cases.network()
    for name in ("dropout", "kron"):
        cases.extended(name, net).save(tmp_path / name)
    net[3].p = 0.5
    assert type(rgpr.load(tmp_path / "kron", net).base) is rgpr.LastLayerLaplace
    with pytest.raises(ValueError, match=r"dropout rates \[0.05\]"):
        rgpr.load(tmp_path / "dropout", net)


@pytest.mark.parametrize("axis", [0, 1])
def test_shared_weights_in_another_order_are_refused(axis):
    net = cases.network()
    model = rgpr.fit(net, cases.data(), cases.data(seed=1), copy=False)
    net[0].weight.data.copy_(net[0].weight.flip(axis))
    with pytest.raises(RuntimeError, match="weights have changed"):
        model.predict(cases.data()[0])


class Gate(nn.Module):
    def forward(self, h):
        owner = self.owner() if type(self.owner) is weakref.ref else self.owner
        return h * owner.gain


@pytest.mark.parametrize("weak", [weakref.ref, weakref.proxy])
def test_a_weak_reference_to_the_owner_reaches_the_copy(weak):
    net, x = cases.network().insert(3, Gate()), cases.data()[0]
    net.gain = nn.Parameter(torch.ones(8))
    vars(net[3])["owner"] = weak(net)
    model = rgpr.fit(net, cases.data(), cases.data(seed=1))
    module, expected = model.module(), model.predict(x)
    nn.init.zeros_(net.gain)
    cases.assert_same(model.predict(x), expected)
    torch.testing.assert_close(module(x)["probs"].double(), expected.probs, atol=1e-4, rtol=0)


class Policy(nn.Sequential):
    def forward(self, x, allowed):
        return super().forward(x) + allowed.log()


@pytest.mark.parametrize("name", ["point", "linearized", "sampled", "swag", "ensemble", "dropout"])
def test_a_class_that_is_ruled_out_gets_no_probability_under_any_base(name):
    net, (x, y) = Policy(*cases.network()), cases.data()
    allowed = (torch.rand(len(x), 3) < 0.5).float().scatter(1, y[:, None], 1.0)
    probs = cases.fitted(name, net, train=((x, allowed), y)).predict((x, allowed)).probs
    assert probs[allowed == 0].max() < 1e-6
    assert rgpr.metrics.accuracy(probs, y) > 0.9


def test_a_vocabulary_is_refused_after_a_few_rows():
    rows, ids = [], torch.randint(100, (400, 8))
    net = nn.Sequential(nn.Embedding(100, 8), nn.Linear(8, 32_000))
    net.register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
    with pytest.raises(ValueError, match="limited to 25,000"):
        rgpr.fit(net, validation=(ids, ids))
    assert 0 < sum(rows) <= 8
