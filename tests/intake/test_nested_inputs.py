"""The forms in which users have their data, and the advice when one cannot be taken."""

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.transforms import v2

import rgpr
from tests import cases, zoo


def _unpadded(data):
    """One example per row, each of its own length, as a tokenizer's `map` leaves them."""
    lengths = data["attention_mask"].sum(dim=1).tolist()
    rows = [
        {"input_ids": ids[:n].tolist(), "attention_mask": [1] * n, "label": int(label), "text": "a"}
        for ids, n, label in zip(data["input_ids"], lengths, data["labels"], strict=True)
    ]
    return datasets.Dataset.from_list(rows)


def _pieces(data):
    return zip(*(tensor.split(5) for tensor in data.values()), strict=True)


def _trimmed(data):
    """Each batch padded to its own longest row."""
    for ids, mask, labels in _pieces(data):
        end = mask.sum(dim=1).max()
        yield {"input_ids": ids[:, :end], "attention_mask": mask[:, :end], "labels": labels}


def _encoding(data):
    return transformers.BatchEncoding({k: v for k, v in data.items() if k != "labels"})


TEXT_FORMS = {
    "BatchEncoding and labels": lambda d: (_encoding(d), d["labels"]),
    "BatchEncoding with labels": transformers.BatchEncoding,
    "lists of numbers": lambda d: {key: value.tolist() for key, value in d.items()},
    "arrays": lambda d: {key: value.numpy() for key, value in d.items()},
    "nested tuples": lambda d: [((ids, mask), y) for ids, mask, y in _pieces(d)],
    "a flat TensorDataset": lambda d: TensorDataset(*d.values()),
    "its loader": lambda d: DataLoader(TensorDataset(*d.values()), batch_size=7),
    "batches of their own lengths": lambda d: list(_trimmed(d)),
    "a Hugging Face dataset": _unpadded,
    "the same in torch format": lambda d: _unpadded(d).with_format("torch"),
    "the same, streamed": lambda d: _unpadded(d).to_iterable_dataset(),
}


@pytest.mark.parametrize("form", TEXT_FORMS)
def test_every_form_of_text_gives_the_same_model(form):
    net, plain = zoo.network("bert"), zoo.labelled("bert")
    data = TEXT_FORMS[form](plain)
    found = cases.extended("kron", net, train=data, taps="whitened").predict(data)
    torch.testing.assert_close(found.mean, zoo.logits(net, zoo.inputs("bert")), atol=1e-5, rtol=0)
    expected = cases.extended("kron", net, train=plain, taps="whitened").predict(plain)
    cases.assert_same(found, expected, 2e-3)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(30, 4), nn.Linear(4, 3)

    def forward(self, ids, weights=None):
        weights = torch.ones_like(ids) if weights is None else weights
        return self.head((self.embedding(ids) * weights[..., None]).sum(dim=1))


def test_a_tensor_that_the_network_could_take_is_not_dropped_in_silence():
    net, ids, weights = Masked(), torch.randint(30, (8, 5)), torch.rand(8, 5)
    model, labels = rgpr.PointEstimate(net), torch.arange(8) % 3
    with pytest.raises(ValueError, match="importance would not reach .* takes weights. Rename"):
        model.predict({"ids": ids, "importance": weights})
    with pytest.raises(ValueError, match=r"also takes weights.*\(\(first, second\), targets\)"):
        model.fit([(ids, labels, weights)])
    for advised in ({"ids": ids, "weights": weights}, [((ids, weights), labels)]):
        torch.testing.assert_close(model.predict(advised).mean, net(ids, weights).double())


def test_a_tensor_that_the_network_has_no_place_for_is_left_out():
    (x, y), model = cases.data(), cases.fitted("kron")
    cases.assert_same(model.predict({"x": x, "y": y, "row": torch.arange(96)}), model.predict(x))


class WholeDict(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(5, 3)

    def forward(self, batch):
        return self.head(torch.cat([batch["left"], batch["right"]], dim=1))


def test_a_network_that_takes_one_dict_gets_it_whole():
    net, x = WholeDict(), {"left": torch.randn(40, 2), "right": torch.randn(40, 3)}
    model = cases.extended("kron", net, train=(x, torch.arange(40) % 3))
    assert model.layers == ["input:left", "input:right", "features"]
    torch.testing.assert_close(model.predict(x).mean, net(x).double())
    torch.testing.assert_close(model.module()(x)["mean"], net(x))


@pytest.mark.parametrize("name", cases.WITH_NETWORK)
def test_bytes_reach_a_network_that_scales_them_as_they_are(name):
    x, y = cases.data()
    x = (40 * x + 100).byte()
    net = cases.network().insert(0, v2.ToDtype(torch.float32, scale=True))
    ours = cases.extended(name, net, train=(x, y), layers=["features"]).predict(x)
    if name not in ("bno", "rio", "dropout"):  # whose GPs or masks depend on the inputs' type
        plain = cases.network().insert(0, nn.Hardtanh(0, 1))  # no table reaches a layer directly
        scaled = cases.extended(name, plain, train=(net[0](x), y), layers=["features"])
        cases.assert_same(ours, scaled.predict(net[0](x)))
    assert (ours.mean - net(x)).abs().mean() < 0.2 * (ours.mean - net(x.float())).abs().mean()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int64, torch.bool])
def test_whole_numbers_become_what_the_network_takes(dtype):
    x = torch.randint(2, (6, 4)).to(dtype)
    table, tokens = cases.network(), Masked()
    torch.testing.assert_close(rgpr.PointEstimate(table).predict(x).mean, table(x.float()).double())
    torch.testing.assert_close(
        rgpr.PointEstimate(tokens).predict(x).mean, tokens(x.long()).double()
    )


def test_boolean_and_nullable_columns_are_numbers():
    frame = pd.DataFrame(
        {
            "size": [0.5, 1.5, -1.0],
            "red": [True, False, True],
            "rooms": pd.array([1, 2, 3], "Int64"),
            "sold": pd.array([False, True, True], "boolean"),
        }
    )
    net, values = cases.network(), [[0.5, 1, 1, 0], [1.5, 0, 2, 1], [-1, 1, 3, 1]]
    model = rgpr.PointEstimate(net)
    torch.testing.assert_close(model.predict(frame).mean, net(torch.tensor(values)).double())
    frame.loc[1, "rooms"] = pd.NA
    with pytest.raises(ValueError, match="NaN or inf in row 1 "):
        model.predict(frame)
    with pytest.raises(TypeError, match="column 'size' holds .*get_dummies"):
        model.predict(frame.assign(size=["s", "m", "l"]))


TEXT = zoo.inputs("bert")
REFUSED = {
    "texts": ("bert", ["a good film", "a bad one"], "Tokenize texts"),
    "a column of texts": ("bert", {"text": ["a good film"]}, "tokenize any texts"),
    "ragged lists": ("bert", {"input_ids": [[3, 4], [5]]}, "padding=True"),
    "unknown ids": ("bert", {"input_ids": TEXT["input_ids"] + 99}, "own tokenizer"),
    "float ids": ("bert", {"input_ids": TEXT["input_ids"].float()}, "must be integers"),
    "uneven rows": ("bert", TEXT | {"attention_mask": TEXT["attention_mask"][:3]}, "same number"),
    "all splits": (
        "bert",
        datasets.DatasetDict(train=_unpadded(zoo.labelled("bert"))),
        r"parts \['train'\]: pass one",
    ),
    "half the inputs": ("two inputs", torch.randn(4, 3, 8, 8), "also needs table"),
    "swapped inputs": (
        "two inputs",
        [((torch.randn(4, 5), torch.randn(4, 3, 8, 8)), torch.zeros(4))],
        "by position to image, table.*dict",
    ),
    "objects": ("vit", np.array([object()]), "must be numbers"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_be_taken_is_refused_with_advice(case):
    name, data, advice = REFUSED[case]
    with pytest.raises((TypeError, ValueError), match=advice):
        rgpr.PointEstimate(zoo.network(name)).predict(data)


def test_an_encoder_without_a_head_is_told_so():
    with pytest.raises(TypeError, match="needs a head"):
        rgpr.PointEstimate(zoo.network("bert").bert).predict(TEXT)
