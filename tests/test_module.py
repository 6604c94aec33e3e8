"""`model.module()`: the same numbers as `predict`, with gradients, in threads, and exported."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import onnxruntime
import pytest
import torch

import rgpr
from tests import cases, zoo
from tests.gp.test_convgp import bars

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*nested tensors is in prototype"),
]
SEVERAL_PASSES = {
    "linearized": "KroneckerLaplace",
    "sampled": "KroneckerLaplace",
    "swag": "SWAG",
    "ensemble": "Ensemble",
    "dropout": "MCDropout",
}
ONE_PASS = [(name, kind) for name, kind in cases.EVERY if name not in SEVERAL_PASSES]
TAPS = ["raw", "standardized", "whitened", "radial"]


def assert_agrees(found, prediction, tolerance=1e-4):
    names = ("mean", "variance", "probs", "novelty", "p_value")
    assert list(found) == [name for name in names if hasattr(prediction, name)]
    for name, value in found.items():
        expected = getattr(prediction, name)
        if expected.ndim == 1:  # a p-value may move by a rank
            close = {"rtol": 10 * tolerance, "atol": 0.03 if name == "p_value" else 10 * tolerance}
            torch.testing.assert_close(torch.as_tensor(value).double(), expected, **close)
            continue
        expected = expected.clamp(max=torch.finfo(torch.as_tensor(value).dtype).max)
        # A logit near zero is a difference of large terms, so errors are beside the row's largest.
        scale = expected.abs().amax(dim=1, keepdim=True)
        assert value.shape == expected.shape
        assert ((torch.as_tensor(value) - expected).abs() <= tolerance * scale).all(), name


def through_onnx(module, x, path):
    """A function that runs the module's ONNX file on keyword arguments of any number of rows."""
    shapes = {name: {0: torch.export.Dim.DYNAMIC} for name in x}
    names = list(module(**x))
    torch.onnx.export(module, (), path, kwargs=x, dynamic_shapes=shapes, verbose=False)
    session = onnxruntime.InferenceSession(path)

    def run(**inputs):
        feed = {
            node.name: v.numpy()
            for node, v in zip(session.get_inputs(), inputs.values(), strict=True)
        }
        return dict(zip(names, session.run(None, feed), strict=True))

    return run


@pytest.mark.parametrize(("name", "likelihood"), ONE_PASS)
def test_the_module_and_its_export_agree_with_predict(name, likelihood):
    taps = TAPS[len(name) % 4]
    model, x = cases.extended(name, None, likelihood, taps=taps), cases.data(seed=1)[0]
    assert_agrees(model.base.module()(x), model.base.predict(x))
    module = model.module()
    exported = torch.export.export(
        module, (x[:5],), dynamic_shapes=({0: torch.export.Dim("rows")},)
    )
    for rows in (x, x[:1], 1e6 * x[:7]):
        assert_agrees(module(rows), model.predict(rows))
        assert_agrees(exported.module()(rows), model.predict(rows))
    assert not exported.constants, "every fitted tensor is a buffer"


def test_the_convolutional_gp_exports_too():
    train = bars(20, 0)
    model = rgpr.RGPR(rgpr.gp.ConvGP(inducing_points=6, patch=3).fit(train, epochs=3)).fit(train)
    shapes = ({0: torch.export.Dim("rows")},)
    exported = torch.export.export(model.module(), (train[0][:3],), dynamic_shapes=shapes)
    assert_agrees(exported.module()(train[0]), model.predict(train[0]))


@pytest.mark.parametrize("name", zoo.MODELS)
def test_the_module_takes_the_networks_own_arguments(name):
    model = cases.extended("kron", zoo.network(name), train=zoo.labelled(name), taps="whitened")
    x = zoo.inputs(name, 12, seed=1)
    assert_agrees(model.module()(**x), model.predict(x))
    if name != "gpt2":  # whose second argument is another
        assert_agrees(model.module()(*x.values()), model.predict(x))


@pytest.mark.parametrize(
    "name", ["bert", "gpt2", "vit", "convnext", "swin", "signal", "two inputs"]
)
def test_onnx_runtime_agrees_with_predict_at_any_batch_size(name, tmp_path):
    taps = "whitened" if len(name) % 2 == 0 else "standardized"
    model = cases.extended("kron", zoo.network(name), train=zoo.labelled(name), taps=taps)
    x = zoo.inputs(name, seed=1)
    run = through_onnx(
        model.module(), {key: value[:5] for key, value in x.items()}, tmp_path / "m.onnx"
    )
    for rows in (x, {key: value[:1] for key, value in x.items()}):
        assert_agrees(run(**rows), model.predict(rows), 1e-3)


@pytest.mark.parametrize(("name", "likelihood"), [pair for pair in ONE_PASS if pair[0] != "svdkl"])
def test_the_modules_gradient_is_the_slope_of_predict(name, likelihood):
    net, train = (
        cases.network(likelihood, dtype=torch.float64),
        cases.data(likelihood, dtype=torch.float64),
    )
    model = cases.extended(name, net, likelihood, train, taps=TAPS[len(name) % 4], variance=1.0)
    x, field = 2 * train[0][:3], "probs" if likelihood == "classification" else "variance"
    module, step = model.module(), torch.randn(3, 4).double()
    ends = [getattr(model.predict(x + sign * 1e-6 * step), field)[:, 0].sum() for sign in (1, -1)]
    gradient = torch.func.grad(lambda x: module(x)[field][:, 0].sum())(x)
    assert (gradient * step).sum().item() == pytest.approx(
        (ends[0] - ends[1]).item() / 2e-6, rel=1e-4
    )
    module(x.requires_grad_())[field][:, 0].sum().backward()
    torch.testing.assert_close(x.grad, gradient)
    assert all(parameter.grad is None for parameter in net.parameters())


def test_a_gradient_asked_of_predict_is_never_silently_zero():
    model, x = cases.extended("kron"), cases.data()[0][:2]

    def confidence(x):
        return model.predict(x).confidence.sum()

    for transform in (torch.func.grad, torch.func.jacfwd):
        with pytest.raises(RuntimeError, match=r"no gradient.*model\.module\(\)"):
            transform(confidence)(x)
    with pytest.warns(UserWarning, match=r"no gradient.*model\.module\(\)"):
        torch.autograd.functional.jacobian(confidence, x)
    with torch.no_grad():
        cases.assert_same(model.predict(x.requires_grad_()), model.predict(x.detach()))


@pytest.mark.parametrize("taps", TAPS)
@pytest.mark.parametrize("name", ["point", "kron", "full", "diag"])
def test_far_inputs_stay_finite_in_float32(name, taps):
    model, x = cases.extended(name, taps=taps, variance=1e-9), cases.data()[0][:4]
    module = model.module()
    assert_agrees(module(1e14 * x), model.predict(1e14 * x))  # whose cube alone would overflow
    for scale in (1e18, 1e25, 1e37):
        found = module(scale * x)
        assert all(
            value.isfinite().all() and value.dtype == torch.float32 for value in found.values()
        )
        assert (found["probs"] - 1 / 3).abs().max() < 1e-3
        assert found["variance"].min() > 1e38


@pytest.mark.parametrize("name", SEVERAL_PASSES)
def test_a_base_of_several_passes_refuses_by_name(name):
    with pytest.raises(TypeError, match=rf"{SEVERAL_PASSES[name]} has no module\(\)"):
        cases.extended(name).module()


def test_the_module_stands_alone():
    net, x = cases.network().train(), cases.data()[0]
    model = cases.extended("kron", net, taps="whitened")
    module, expected = model.module(), model.predict(x)
    assert not any(parameter.requires_grad for parameter in module.parameters())
    assert_agrees(torch.nn.Sequential(module).train()(x), expected)
    twin = copy.deepcopy(module).double()
    for tensor in module.state_dict().values():
        tensor.zero_()
    assert_agrees(twin(x), expected)
    module.load_state_dict(twin.state_dict())
    assert_agrees(module(x), expected)
    assert module.to("meta")(x.to("meta"))["probs"].is_meta
    assert net.training
    cases.assert_same(model.predict(x), expected)


def in_threads(function, count=12):
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(function, range(count)))


class Meeting(torch.nn.Module):
    """Makes passes overlap: each waits here a little for another thread's."""

    barrier = None

    def forward(self, x):
        if Meeting.barrier is not None:
            try:
                Meeting.barrier.wait(0.005)
            except threading.BrokenBarrierError:
                Meeting.barrier.reset()
        return x


@pytest.mark.parametrize("name", cases.BASES)
def test_threads_get_the_right_numbers_and_leave_the_network_alone(name, monkeypatch):
    net, x = cases.network().insert(4, Meeting()).train(), cases.data()[0][:8]
    model, weights = cases.extended(name, net, taps="whitened"), copy.deepcopy(net.state_dict())
    expected = [model.predict(x + i, samples=2, seed=i % 2) for i in range(12)]
    monkeypatch.setattr(Meeting, "barrier", threading.Barrier(2))
    found = in_threads(lambda i: model.predict(x + i, samples=2, seed=i % 2))
    for ours, right in zip(found, expected, strict=True):
        cases.assert_same(ours, right)
    if name not in SEVERAL_PASSES:
        module = model.module()
        for ours, right in zip(in_threads(lambda i: module(x + i)), expected, strict=True):
            assert_agrees(ours, right)
    torch.testing.assert_close(net.state_dict(), weights, rtol=0, atol=0)
    assert all(
        m.training and not m._forward_hooks and not m._forward_pre_hooks for m in net.modules()
    )


def test_a_base_that_is_not_known_to_be_safe_takes_turns(monkeypatch):
    class Stateful(rgpr.BaseMethod):
        def outputs(self, x, samples, seed):
            self.latest = x
            self.forward(x)
            return rgpr.Gaussian(self.latest)

    model, x = Stateful(Meeting()), torch.zeros(2, 3)
    monkeypatch.setattr(Meeting, "barrier", threading.Barrier(2))
    assert in_threads(lambda i: model.predict(x + i).mean.mean().item()) == list(range(12))


@pytest.mark.parametrize("likelihood", ["classification", "regression"])
def test_the_module_of_a_loaded_model_compiles_as_one_graph(likelihood, tmp_path):
    net, (train, validation, (x, _)) = (
        cases.network(likelihood),
        (cases.data(likelihood, seed=seed) for seed in range(3)),
    )
    (model := rgpr.fit(net, train, validation, likelihood)).save(tmp_path / "model")
    module = rgpr.load(tmp_path / "model", net).module()
    assert_agrees(torch.compile(module, backend="eager", fullgraph=True)(x), model.predict(x))
