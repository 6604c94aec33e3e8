"""Tiny random networks of many kinds, each with data in the form that its users would have."""

import functools

import timm
import torch
import transformers
from torch import nn
from torch.nn.utils import rnn

from rgpr_lab.networks.training import seeded

ROWS, LENGTH, CLASSES = 24, 9, 3


def bert():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=30, num_hidden_layers=8, num_labels=CLASSES, initializer_range=0.3, **sizes
    )
    return transformers.BertForSequenceClassification(config)


def gpt2():
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "bos_token_id": 1, "eos_token_id": 1}
    config = transformers.GPT2Config(
        vocab_size=30, num_labels=CLASSES, pad_token_id=0, initializer_range=0.3, **sizes
    )
    return transformers.GPT2ForSequenceClassification(config)


def vit():
    sizes = {"img_size": 32, "patch_size": 8, "embed_dim": 12, "depth": 6, "num_heads": 2}
    return timm.create_model("vit_tiny_patch16_224", num_classes=CLASSES, drop_rate=0.1, **sizes)


def convnext():
    sizes = {"dims": (8, 12, 16, 20), "depths": (1, 1, 1, 1), "conv_mlp": False}
    return timm.create_model("convnext_atto", num_classes=CLASSES, drop_rate=0.1, **sizes)


def swin():
    sizes = {
        "img_size": 32,
        "embed_dim": 8,
        "depths": (2, 2),
        "num_heads": (1, 2),
        "window_size": 4,
    }
    name = "swin_tiny_patch4_window7_224"
    return timm.create_model(name, num_classes=CLASSES, drop_rate=0.1, drop_path_rate=0, **sizes)


class GRU(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(30, 6)
        self.gru = nn.GRU(6, 8, num_layers=2, dropout=0.2, batch_first=True)
        self.head = nn.Linear(8, CLASSES)

    def forward(self, ids, lengths):
        packed = rnn.pack_padded_sequence(self.embedding(ids), lengths.cpu(), True, False)
        return self.head(self.gru(packed)[1][-1])


class Signal(nn.Module):
    """A GRU on real-valued steps, which returns its logits first in a tuple."""

    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(4, 8, batch_first=True), nn.Linear(8, CLASSES)
        self.dropout = nn.Dropout(0.1)

    def forward(self, x):
        steps, _ = self.gru(x)
        return self.head(self.dropout(steps[:, -1])), steps


class Encoder(nn.Module):
    """torch's own transformer, whose mask marks the padding, behind a [CLS] token."""

    def __init__(self, batch_first):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 12, dropout=0.1, batch_first=batch_first)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=batch_first)
        self.embed, self.head = nn.Linear(4, 8), nn.Linear(8, CLASSES)
        self.token, self.batch_first = nn.Parameter(torch.randn(1, 1, 8)), batch_first

    def forward(self, x, mask):
        h = torch.cat([self.token.expand(x.shape[0], -1, -1), self.embed(x)], dim=1)
        mask = nn.functional.pad(mask, (1, 0))
        h = self.encoder(h if self.batch_first else h.transpose(0, 1), src_key_padding_mask=mask)
        return self.head(h[:, 0] if self.batch_first else h[0])


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.eye = nn.Sequential(
            nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        )
        self.body = nn.Sequential(
            nn.Linear(9, 8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, CLASSES)
        )

    def forward(self, image, table):
        return self.body(torch.cat([self.eye(image), table], dim=1))


def real(length=LENGTH):
    """Which positions are not padding. The first row has none."""
    return (
        torch.arange(length)
        < torch.tensor([LENGTH, *(2 + i % 7 for i in range(ROWS - 1))])[:, None]
    )


def _ids(length):
    return nn.functional.pad(torch.randint(2, 30, (ROWS, LENGTH)), (0, length - LENGTH)) * real(
        length
    )


def _text(length):
    return {"input_ids": _ids(length), "attention_mask": real(length).long()}


def _steps(length):
    junk = torch.full((ROWS, length - LENGTH, 4), 7.0)
    return {"x": torch.cat([torch.randn(ROWS, LENGTH, 4), junk], dim=1), "mask": ~real(length)}


def _images(_):
    return {"x": torch.randn(ROWS, 3, 32, 32)}


MODELS = {  # name: (the network, its keyword arguments for a padded length)
    "bert": (bert, _text),
    "gpt2": (gpt2, _text),
    "vit": (vit, _images),
    "convnext": (convnext, _images),
    "swin": (swin, _images),
    "gru": (GRU, lambda length: {"ids": _ids(length), "lengths": real().sum(dim=1)}),
    "signal": (Signal, lambda _: {"x": torch.randn(ROWS, LENGTH, 4)}),
    "encoder": (functools.partial(Encoder, True), _steps),
    "time first": (functools.partial(Encoder, False), _steps),
    "two inputs": (
        TwoInputs,
        lambda _: {"image": torch.randn(ROWS, 3, 8, 8), "table": torch.randn(ROWS, 5)},
    ),
}
PADDED = ["bert", "gpt2", "gru", "encoder", "time first"]


def network(name):
    with seeded(0):
        return MODELS[name][0]().eval()


def inputs(name, length=LENGTH, seed=0):
    with seeded(seed):
        return MODELS[name][1](length)


def logits(net, x):
    with torch.no_grad():
        result = net(**x)
    return (result if isinstance(result, torch.Tensor) else result[0]).double()


def labelled(name, length=LENGTH, seed=0):
    return inputs(name, length, seed) | {"labels": torch.arange(ROWS) % CLASSES}
