"""The module and the ONNX file give what `predict` gives, or `export` refuses."""

import onnxruntime
import pytest
import torch
from torch import nn

import rgpr
from tests import cases


class Scaled(nn.Sequential):
    def forward(self, x):
        return super().forward((x - torch.tensor([1.7e9, 0, 0, 0])) / torch.tensor([60.0, 1, 1, 1]))


def with_time_stamps(seed):
    x, y = cases.data(rows=600, seed=seed, dtype=torch.float64)
    return x * torch.tensor([60.0, 1, 1, 1]) + torch.tensor([1.7e9, 0, 0, 0]), y


@pytest.mark.parametrize("taps", ["standardized", "whitened", "radial"])
def test_a_column_with_a_large_offset_keeps_its_digits(taps):
    net, (x, _) = Scaled(*cases.network()), with_time_stamps(2)
    model = rgpr.RGPR(rgpr.PointEstimate(net), ["input"], 1.0, taps).fit(with_time_stamps(0))
    found = model.predict(x)
    assert len(found.by_tap["input"].unique()) > 590
    # The network rounds a time stamp to two minutes, and the tap must not.
    assert (
        model.predict(x + torch.tensor([1.0, 0, 0, 0])).by_tap["input"] != found.by_tap["input"]
    ).all()
    torch.testing.assert_close(
        model.module()(x)["variance"].double(), found.variance, rtol=1e-3, atol=1e-6
    )


class Tagger(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.words, self.head, self.fixed = nn.Embedding(50, 16), nn.Linear(16, 4), fixed

    def forward(self, ids):
        scale = len(ids[0]) / 12 if self.fixed else 1  # An exporter takes `len` for a constant.
        return self.head((scale * self.words(ids)).tanh())


@pytest.mark.parametrize("fixed", [False, True])
def test_a_tagger_is_exported_for_every_length_or_not_at_all(fixed, tmp_path):
    net, ids, path = Tagger(fixed), torch.randint(50, (300, 12)), tmp_path / "model.onnx"
    model = rgpr.fit(net, validation=(ids, net(ids).argmax(dim=-1)))
    if fixed:
        with pytest.raises(RuntimeError, match="another length"):
            model.export(path, ids)
        assert not path.exists()
        return
    model.export(path, ids)
    (probs,) = onnxruntime.InferenceSession(path).run(["probs"], {"ids": ids[:5, :7].numpy()})
    expected = model.predict(ids[:5, :7]).probs
    torch.testing.assert_close(torch.tensor(probs).double(), expected, atol=1e-3, rtol=0)


def test_a_type_that_onnx_runtime_lacks_is_named(tmp_path):
    model = rgpr.fit(cases.network(dtype=torch.bfloat16), cases.data(), cases.data(seed=1))
    with pytest.raises(TypeError, match=r"bfloat16.*network\.float\(\)"):
        model.export(tmp_path / "model.onnx", cases.data()[0])
    assert not list(tmp_path.iterdir())
