"""`model.export`: one ONNX file that decides as the model does."""

import onnxruntime
import pytest
import torch
from torch import nn

import rgpr
from rgpr_lab.networks.architectures import resnet18
from tests import cases, zoo
from tests.decisions.simulation import trained
from tests.intake.test_positions import tagger, texts


def assert_file_agrees(model, path, x, level=0.9):
    session, expected = onnxruntime.InferenceSession(path), model.predict(x)
    values = session.run(None, {name: tensor.numpy() for name, tensor in x.items()})
    found = {node.name: v for node, v in zip(session.get_outputs(), values, strict=True)}
    wanted = {name: getattr(expected, name) for name in ("mean", "variance", "novelty", "p_value")}
    if model.likelihood == "regression":
        wanted |= dict(zip(("lower", "upper"), expected.interval(level), strict=True))
    else:
        wanted |= {name: getattr(expected, name) for name in ("probs", "labels", "confidence")}
        wanted["sets"] = expected.sets(level)
    assert found.keys() == wanted.keys()
    for name, right in wanted.items():
        ours, right = (torch.as_tensor(t).double()[expected.valid] for t in (found[name], right))
        assert ours.isclose(right, rtol=0.01, atol=0.005).double().mean() > 0.99, name


@pytest.mark.parametrize("likelihood", ["classification", "regression"])
def test_a_table_with_a_strange_rare_class(likelihood, tmp_path, capsys):
    y = torch.multinomial(torch.tensor([0.47, 0.47, 0.06]), 3000, replacement=True)
    x = 3 * torch.eye(3, 8)[y] + torch.randn(3000, 8) * (1 + (y[:, None] == 2))
    y = y if likelihood == "classification" else x[:, :3] * torch.rand(3000, 3)
    network = trained(x[:500], y[:500], 3)
    model = rgpr.fit(network, (x[:500], y[:500]), (x[500:2500], y[500:2500]), likelihood)
    model.export(tmp_path / "model.onnx", x[:1], level=0.8)
    for rows in (x[2500:], x[:1], 1e3 * x[:5]):
        assert_file_agrees(model, tmp_path / "model.onnx", {"input": rows}, 0.8)
    content = (tmp_path / "model.onnx").read_bytes()
    assert b".py" not in content
    assert x[0].numpy().tobytes() not in content
    assert not capsys.readouterr().out


def test_a_resnet(tmp_path):
    x, network = torch.rand(100, 3, 16, 16), resnet18(3, width=4).eval()
    model = rgpr.fit(network, validation=(x[:80], torch.arange(80) % 3))
    model.export(tmp_path / "model.onnx", torch.utils.data.DataLoader(x, 7))
    assert_file_agrees(model, tmp_path / "model.onnx", {"input": x[80:]})


@pytest.mark.parametrize("tags", [False, True])
def test_texts_of_any_length(tags, tmp_path):
    network = tagger() if tags else zoo.network("bert")
    data = [texts(network, s) if tags else zoo.labelled("bert", seed=s) for s in range(3)]
    model = rgpr.fit(network, data[0], data[1:])
    model.export(tmp_path / "model.onnx", data[0])
    for x in (zoo.inputs("bert", seed=5), zoo.inputs("bert", 12, seed=6)):
        assert_file_agrees(model, tmp_path / "model.onnx", x)


def test_nothing_is_written_over_another_file_or_for_a_level_that_cannot_be_held(tmp_path):
    (x, _), path = cases.data(), tmp_path / "weights.pt"
    model = rgpr.fit(cases.network(), cases.data(), cases.data(seed=1))
    path.write_bytes(b"weights")
    with pytest.raises(FileExistsError, match="not marked as an export"):
        model.export(path, x)
    with pytest.raises(ValueError, match="0.999 needs at least 999"):
        model.export(tmp_path / "model.onnx", x, level=0.999)
    assert ([*tmp_path.iterdir()], path.read_bytes()) == ([path], b"weights")


def test_a_network_that_fixes_its_rows_is_refused(tmp_path):
    class Looping(nn.Linear):
        def forward(self, x):
            return super().forward(x.reshape(len(x), -1))

    model = rgpr.fit(Looping(4, 3), cases.data()[0], cases.data(seed=1)[0])
    with pytest.raises(RuntimeError, match="another number of rows"):
        model.export(tmp_path / "model.onnx", cases.data()[0])
    assert not [*tmp_path.iterdir()]
