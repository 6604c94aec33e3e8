"""A model owns a frozen copy of its network, so that neither can change the other."""

import gc
import weakref

import pytest
import torch
from torch import nn

import rgpr
from tests import cases


class Adapted(nn.Module):
    """Two adapters, of which a plain attribute picks one."""

    def __init__(self):
        super().__init__()
        self.adapters, self.active = nn.ModuleList(nn.Linear(4, 4) for _ in range(2)), 0

    def forward(self, x):
        return x + self.adapters[self.active](x)


def adapted():
    return cases.network().insert(0, Adapted())


def fused_step(net):
    cases.loss(net(cases.data()[0]), cases.data()[1]).backward()
    torch.optim.AdamW(net.parameters(), 0.3, fused=True).step()


WRITES = {"a fused step": fused_step, "through .data": lambda net: net[1].weight.data.mul_(2)}
CHANGES = WRITES | {"another adapter": lambda net: setattr(net[0], "active", 1)}


def fit(net, **options):
    return rgpr.fit(net, cases.data(), cases.data(seed=1), **options)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", [*cases.WITH_NETWORK, "rgpr.fit"])
def test_no_later_change_of_the_network_reaches_a_model(name, change):
    net, x = adapted(), cases.data()[0]
    model = fit(net) if name == "rgpr.fit" else cases.extended(name, net)
    before, logits = model.predict(x), net(x)
    CHANGES[change](net)
    assert not torch.allclose(net(x), logits, atol=0.1)
    cases.assert_same(model.predict(x), before)


@pytest.mark.parametrize("change", WRITES)
def test_without_a_copy_the_weights_are_shared_and_a_change_is_refused(change, tmp_path):
    net, x = adapted(), cases.data()[0]
    fitted = fit(net, copy=False)
    fitted.save(tmp_path / "model")
    models = fitted, rgpr.load(tmp_path / "model", net, copy=False)
    for model in models:
        assert model.base.network[1].weight is net[1].weight
        cases.assert_same(model.predict(x), fit(net).predict(x))
    WRITES[change](net)
    for model in models:
        for call in (lambda m: m.predict(x), lambda m: m.module(), lambda m: m.save("unused")):
            with pytest.raises(RuntimeError, match="weights have changed.*fit it again"):
                call(model)


def test_fitting_again_takes_the_network_as_it_is_then():
    net, (x, y) = adapted(), cases.data()
    unfitted, base = rgpr.PointEstimate(net), rgpr.LastLayerLaplace(net).fit((x, y))
    plain, model = rgpr.RGPR(unfitted).fit(x), rgpr.RGPR(base).fit(x)
    before = model.predict(x)
    base.fit((x, y))  # on the same network, for which the taps' statistics still hold
    cases.assert_same(model.predict(x), before)
    net[0].active = 1
    torch.testing.assert_close(unfitted.predict(x).mean, net(x).double())
    torch.testing.assert_close(plain.predict(x).mean, before.mean)
    base.fit((x, y))
    with pytest.raises(RuntimeError, match="have changed.*fit RGPR again"):
        model.predict(x)
    for each in (plain, model):
        torch.testing.assert_close(each.fit(x).predict(x).mean, net(x).double())


def quantised(seed):
    net = cases.network(seed=seed)
    del net[1]  # so that the state_dict has no plain tensor which differs
    return torch.ao.quantization.quantize_dynamic(net, {nn.Linear}, torch.qint8)


@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_load_notices_what_the_weights_digest_cannot_see(tmp_path):
    net, x, path = adapted(), cases.data()[0], tmp_path / "model"
    fit(net).save(path)
    net[0].active = 1
    with pytest.raises(ValueError, match="other outputs.*adapter"):
        rgpr.load(path, net)
    (model := fit(quantised(0))).save(path)
    cases.assert_same(rgpr.load(path, quantised(0)).predict(x), model.predict(x))
    with pytest.raises(ValueError, match="other outputs.*quantised"):
        rgpr.load(path, quantised(1))


def test_the_users_modules_are_never_written_to():
    class Guarded(nn.ReLU):
        def __setattr__(self, name, value):
            assert self is not guarded, name
            super().__setattr__(name, value)

    guarded = None
    net = cases.network().insert(3, Guarded()).train()
    guarded = net[3]
    fit(net).predict(cases.data()[0])
    assert all(module.training and not module._forward_hooks for module in net.modules())


class Mixed(nn.Sequential):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return super().forward(x).float()


def with_proxy(alive):
    net, trainer = cases.network(), nn.Identity()
    vars(net).update(trainer=weakref.proxy(trainer), owner=[trainer] * alive)
    del trainer
    gc.collect()
    return net


def compiled(part):
    net = cases.network()
    if part:
        net[4] = torch.compile(net[4], backend="eager")
    else:
        net.compile(backend="eager")
    net(cases.data()[0])
    return net


@pytest.mark.parametrize(
    ("build", "tolerance"),
    [
        (lambda: compiled(part=False), 0),
        (lambda: compiled(part=True), 0),
        (lambda: with_proxy(alive=False), 0),
        (lambda: with_proxy(alive=True), 0),
        (lambda: Mixed(*cases.network()), 0.02),
    ],
)
def test_a_network_as_a_training_script_leaves_it_gives_the_plain_ones_model(build, tolerance):
    x, model, plain = cases.data(seed=2)[0], fit(build()), fit(cases.network())
    assert type(model.base) is rgpr.LastLayerLaplace
    assert (model.predict(x).probs - plain.predict(x).probs).abs().max() <= tolerance
    assert (model.module()(x)["probs"] - plain.module()(x)["probs"]).abs().max() <= tolerance
    assert model.radius(0.5) == pytest.approx(plain.radius(0.5), rel=0.1)


class Merging(nn.Linear):
    """Folds its adapter into its weight in eval mode, as loralib's layers do."""

    def __init__(self):
        super().__init__(4, 4)
        self.extra, self.folded = nn.Parameter(torch.randn(4, 4)), False

    def train(self, mode=True):
        if self.folded == mode:
            self.weight.data += (-1 if mode else 1) * self.extra.data
            self.folded = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.folded else x @ self.extra.T)


@pytest.mark.parametrize("training", [False, True])
def test_swag_keeps_an_adapter_that_merges_itself(training):
    net, (x, y) = nn.Sequential(Merging(), nn.ReLU(), nn.Linear(4, 3)).train(training), cases.data()
    trained, collected = rgpr.SWAG(net).fit((x, y), epochs=2, lr=1e-12), rgpr.SWAG(net)
    collected.collect(net.train(not training)).collect(net.train(training))
    for model in (trained, collected):
        torch.testing.assert_close(model.predict(x).mean.float(), net(x), atol=1e-4, rtol=0)
