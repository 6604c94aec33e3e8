"""Torch's global settings reach the user's network, and none of rgpr's own arithmetic."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import rgpr
from tests import cases, zoo

aten = torch.ops.aten


class Rounding(TorchDispatchMode):
    """Rounds the operands of every float32 product to ten bits, as TF32 does."""

    def __init__(self, spared=()):
        super().__init__()
        self.spared = spared  # shapes of weights whose products stay exact

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        product = func.overloadpacket in (aten.mm, aten.addmm, aten.bmm)
        if product and args[-1].dtype == torch.float32 and args[-1].shape not in self.spared:
            args = (
                *args[:-2],
                *((each.view(torch.int32) & -8192).view(each.dtype) for each in args[-2:]),
            )
        return func(*args, **(kwargs or {}))


@pytest.fixture
def tf32():
    before = torch.backends.cuda.matmul.fp32_precision
    yield lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    torch.backends.cuda.matmul.fp32_precision = before


def test_tf32_reaches_no_statistic_and_does_not_hide_the_last_layer(tf32):
    net, (train, validation, (x, _)) = cases.network(), (cases.data(seed=s) for s in range(3))
    own = [torch.Size(shape) for shape in [(4, 8), (8, 6), (6, 3)]]

    def novelty():
        with Rounding(own):
            model = rgpr.fit(net, train, validation)
            return torch.stack([model.predict(x).novelty, model.module()(x)["novelty"].double()])

    exact, rounded = rgpr.fit(net, train, validation).predict(x).novelty, novelty()
    assert (rounded - exact).abs().max() > 5e-3  # unless rgpr knows, which it does from here on
    tf32()
    assert (novelty() - exact).abs().max() < 5e-4
    with Rounding():
        assert type(rgpr.fit(net, train, validation).base) is rgpr.LastLayerLaplace


class LikeCudnn(TorchFunctionMode):
    """Refuses a recurrent layer in eval mode whose result will be differentiated."""

    calls = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is torch.gru and result[0].requires_grad:
            rate = next(i for i, value in enumerate(args) if isinstance(value, float))
            assert args[rate : rate + 2] == (0.0, True)
            self.calls += 1
        return result


def test_a_recurrent_layer_is_differentiated_in_train_mode_without_dropout():
    with LikeCudnn() as checked:
        cases.fitted("linearized", zoo.network("gru"), train=zoo.labelled("gru"))
    assert checked.calls
    model = cases.extended("kron", zoo.network("signal"), train=zoo.labelled("signal"))
    x = zoo.inputs("signal")["x"].requires_grad_()
    with LikeCudnn() as checked:
        model.module()(x)["probs"][:, 0].sum().backward()
    assert checked.calls == 1
    assert x.grad.abs().sum() > 0


def test_an_autocast_for_apples_gpus_does_not_reach_the_network():
    network, seen = cases.network(), []
    network.register_forward_pre_hook(lambda *_: seen.append(torch.is_autocast_enabled("mps")))
    torch.set_autocast_enabled("mps", True)
    try:
        rgpr.PointEstimate(network).predict(cases.data()[0])
    finally:
        torch.set_autocast_enabled("mps", False)
    assert seen
    assert not any(seen)
