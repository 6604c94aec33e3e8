"""Each recipe of the manual, on small networks of the kind that it names."""

import re

import lightning
import onnxruntime
import pandas as pd
import pytest
import tokenizers
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import rgpr
from tests import cases, zoo
from tests.intake.test_positions import tagger
from tests.test_examples import ROOT

PAGE = (ROOT / "docs" / "recipes.md").read_text("utf-8")
WORDS = ["[PAD]", *"the a cat dog sat ran on mat".split()]


def follow(heading, **names):
    names |= {"rgpr": rgpr, "onnxruntime": onnxruntime}
    exec(re.search(rf"## {heading}\n.*?```python\n(.*?)```", PAGE, re.DOTALL)[1], names)
    return names


def sentences():
    model = tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[PAD]")
    splitter = tokenizers.Tokenizer(model)
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, pad_token="[PAD]", model_max_length=12
    )
    texts = [" ".join(WORDS[i] for i in torch.randint(1, 9, (4 + n % 5,))) for n in range(100)]
    return {"tokenizer": tokenizer, "texts": texts, "new_texts": ["the cat", "a dog ran"]}


def test_a_classifier(capsys):
    labels = [n % 3 for n in range(100)]
    follow(
        "A Hugging Face classifier", classifier=zoo.network("bert"), labels=labels, **sentences()
    )
    assert capsys.readouterr().out.count("LABEL_") == 2


def test_an_encoder():
    encoder, images = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU()), torch.rand(100, 1, 8, 8)
    found = follow("An encoder.*?", encoder=encoder, images=images, new_images=9 * images[:9])
    assert found["unusual"].all()
    assert found["alarm"]


def test_a_table(capsys):
    def frame(seed):
        x, y = cases.data("regression", outputs=1, seed=seed)
        return pd.DataFrame(x.numpy(), columns=[*"abcd"]).assign(price=y[:, 0].numpy())

    tables = {"train": frame(0), "validation": frame(1), "for_sale": frame(2)[[*"dcba"]]}
    follow("A table", network=cases.network("regression", 1), **tables)
    assert capsys.readouterr().out.split()[:3] == ["mean", "lower", "upper"]


def test_a_tagger():
    names = sentences()
    ids = names["tokenizer"](names["texts"], padding=True, return_tensors="pt")["input_ids"]
    found = follow("A tagger", tagger=tagger(), tags=(ids % 3).where(ids > 0, -100), **names)
    assert found["doubtful"].shape == (2, 3)
    assert not found["doubtful"][0, 2]


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = cases.network()

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch, _):
        return cases.loss(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class Data(lightning.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(TensorDataset(*cases.data()), 32, shuffle=True)

    def val_dataloader(self):
        return DataLoader(TensorDataset(*cases.data(seed=1)), 32)


@pytest.mark.filterwarnings("ignore")
def test_a_lightning_module_and_serving_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", barebones=True)
    found, (x, y) = (
        follow("A Lightning module", trainer=trainer, module=Module(), data=Data()),
        cases.data(seed=2),
    )
    model = rgpr.load("uncertainty.safetensors", found["module"])
    served = follow("Serving with ONNX", model=model, x=x)
    assert (served["labels"] == y.numpy()).mean() > 0.8
    assert (served["sets"] == model.predict(x).sets(0.9).numpy()).all()
