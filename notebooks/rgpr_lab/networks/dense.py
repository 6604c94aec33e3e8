"""A tagger and a segmenter with their data. Each meets a kind of thing that it has no class for."""

from __future__ import annotations

import random
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from rgpr_lab.data import scenes, words
from rgpr_lab.networks import probes, recipes, training

IGNORED = -100
Batches = list[tuple[Any, Tensor]]


class Part(NamedTuple):
    """Test data. `unknown` marks, in each batch, the positions that belong to no class."""

    batches: Batches
    unknown: list[Tensor]
    sentences: list[words.Sentence] | None = None


class Problem(NamedTuple):
    """A trained network, the data for `rgpr.fit`, and test data by their source."""

    title: str
    network_title: str
    network: nn.Module
    classes: list[str]
    train: Batches | None
    validation: Batches
    tests: dict[str, Part]


def tagging(profile: str, seed: int, device: torch.device) -> Problem:
    """BERT that finds names, on WNUT-17. It knows neither products nor creative works."""
    encode: Callable[[list[list[str]]], Encoded]
    if profile == "quick":
        network, encode = _small_tagger(seed), _looked_up
        own, tests = words.made_up(900, seed + 1, products=True), {}
        titles = "made-up sentences (synthetic)", "a BERT of 1 block, trained on such sentences"
    else:
        network = probes.pretrained(probes.TAGGER, "AutoModelForTokenClassification")
        encode = _tokenizer(probes.pretrained(probes.TAGGER, "AutoTokenizer"))
        own = words.wnut("emerging.dev.conll")
        tests = {"another source": words.wnut("emerging.test.annotated")}
        titles = "WNUT-17", probes.TAGGER
    random.Random(seed).shuffle(own)
    classes, cut = list(network.config.id2label.values()), 2 * len(own) // 3
    parts = {"the same source": own[cut:]} | tests
    tested = {name: _tagged(sentences, encode, classes) for name, sentences in parts.items()}
    validation = _tagged(own[:cut], encode, classes).batches
    return Problem(*titles, network.to(device).eval(), classes, None, validation, tested)


def segmentation(profile: str, seed: int, device: torch.device) -> Problem:
    """A small segmenter, trained here. The pixels of cars are left out of its training."""
    if profile == "quick":
        names, title, width, epochs = scenes.MADE_UP, "made-up scenes (synthetic)", 8, 12
        train, own = scenes.made_up(96, seed, cars=False), scenes.made_up(200, seed + 1, cars=True)
        other = scenes.made_up(64, seed + 2, cars=True, light=0.85)
    else:
        names, title, width, epochs = scenes.CAMVID, "CamVid at 160 × 120", 16, 30
        train, own, other = map(scenes.camvid, ("train", "val", "test"))
    classes = [name for name in names if name != "car"]
    numbers = torch.tensor([classes.index(n) if n in classes else IGNORED for n in [*names, ""]])

    def part(data: scenes.Scenes, rows: Tensor | slice = slice(None)) -> Part:
        images, labels = (each[rows].split(16) for each in data)
        batches = [(x, numbers[y]) for x, y in zip(images, labels, strict=True)]
        return Part(batches, [y == names.index("car") for y in labels])

    with training.seeded(seed):
        network, order = _Segmenter(width, len(classes)).to(device), torch.randperm(len(own[0]))
    _train(network, network, (train[0], numbers[train[1]]), epochs, seed)
    first, second = order.tensor_split([2 * len(order) // 3])
    tests = {"the same source": part(own, second), "another source": part(other)}
    about = f"a U-Net of width {width}, trained for {epochs} epochs without cars"
    return Problem(
        title, about, network, classes, part(train).batches, part(own, first).batches, tests
    )


class _Segmenter(nn.Module):
    """Three halvings, and back up to half of the image's size, at which the head runs."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()

        def layer(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
            filters = nn.Conv2d(inputs * width or 3, outputs * width, 3, stride, 1, bias=False)
            return nn.Sequential(filters, nn.BatchNorm2d(outputs * width), nn.ReLU())

        lowest = nn.Sequential(layer(2, 4, 2), layer(4, 4), layer(4, 4))
        self.down = nn.ModuleList([layer(0, 1, 2), layer(1, 2, 2), lowest])
        self.up = nn.ModuleList([layer(6, 2), layer(3, 2)])
        self.head = nn.Conv2d(2 * width, classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        levels = [2 * x - 1]
        for layer in self.down:
            levels.append(layer(levels[-1]))
        h = levels.pop()
        for layer in self.up:
            h = layer(torch.cat([functional.interpolate(h, levels[-1].shape[2:]), levels.pop()], 1))
        return functional.interpolate(self.head(h), x.shape[2:], mode="bilinear")


def _train(
    network: nn.Module, logits: Callable[[Tensor], Tensor], data: Any, epochs: int, seed: int
) -> None:
    device, optimizer = next(network.parameters()).device, torch.optim.Adam(network.parameters())
    steps = epochs * -(-len(data[1]) // 8)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps)

    def loss(x: Tensor, y: Tensor) -> Tensor:
        return functional.cross_entropy(logits(x.to(device)), y.to(device))

    options: dict[str, Any] = {"seed": seed, "label": "Training", "batch_size": 8}
    train = partial(training.train, loss, optimizer, data, range(epochs), **options)
    settings = str({"epochs": epochs} | options)
    recipes.train_once(network.train(), data, settings, partial(train, after_step=schedule.step))
    network.eval()


Encoded = tuple[dict[str, Tensor], list[list[int | None]]]  # with the word behind each token


def _tokenizer(tokenizer: Any) -> Callable[[list[list[str]]], Encoded]:
    def encode(texts: list[list[str]]) -> Encoded:
        found = tokenizer(texts, is_split_into_words=True, padding=True, return_tensors="pt")
        return dict(found), [found.word_ids(row) for row in range(len(texts))]

    return encode


def _looked_up(texts: list[list[str]]) -> Encoded:
    rows = [torch.tensor([1 + words.VOCABULARY.index(word) for word in text]) for text in texts]
    ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}, [[*range(len(t))] for t in texts]


def _tagged(
    sentences: list[words.Sentence],
    encode: Callable[[list[list[str]]], Encoded],
    classes: list[str],
    size: int = 32,
) -> Part:
    """In batches. A word's tag goes to its first token, and its other tokens are ignored."""
    part = Part([], [], sentences)
    for start in range(0, len(sentences), size):
        some = sentences[start : start + size]
        inputs, owners = encode([[word for word, _ in sentence] for sentence in some])
        labels = torch.full_like(inputs["input_ids"], IGNORED)
        unknown = torch.zeros_like(labels, dtype=torch.bool)
        for row, sentence in enumerate(some):
            for place, (_, tag) in enumerate(sentence):
                if place in owners[row] and tag in classes:
                    labels[row, owners[row].index(place)] = classes.index(tag)
                elif place in owners[row]:
                    unknown[row, owners[row].index(place)] = True
        part.batches.append((inputs, labels))
        part.unknown.append(unknown)
    return part


def _small_tagger(seed: int) -> Any:
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    options: dict[str, Any] = sizes | {"id2label": dict(enumerate(words.TAGS))}
    config = transformers.BertConfig(
        vocab_size=1 + len(words.VOCABULARY), num_hidden_layers=1, **options
    )
    with training.seeded(seed):
        network = transformers.BertForTokenClassification(config)
    sentences = words.made_up(600, seed, products=False)
    ((inputs, labels),) = _tagged(sentences, _looked_up, words.TAGS, size=600).batches
    _train(
        network, lambda ids: network(ids, ids > 0).logits.mT, (inputs["input_ids"], labels), 4, seed
    )
    return network
