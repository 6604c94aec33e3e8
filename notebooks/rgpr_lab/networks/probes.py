"""A frozen transformer with a linear head, and the data that it classifies."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from rgpr_lab.data import datasets, intents, outliers
from rgpr_lab.networks.training import seeded

Batches = list[tuple[dict[str, Tensor], Tensor]]
TEXT, VISION = "sentence-transformers/all-MiniLM-L6-v2", "facebook/dinov2-small"
TAGGER = "dslim/bert-base-NER"
_REVISIONS = {
    TAGGER: "d1a3e8f13f8c3566299d95fcfc9a8d2382a9affc",
    TEXT: "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    VISION: "ed25f3a31f01632728cabb09d1542f84ab7b0056",
}
_TINY = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}


class Task(NamedTuple):
    """A trained classifier, its data, and outliers by name. All data are lists of batches."""

    title: str
    network_title: str
    network: nn.Module
    train: Batches
    validation: Batches
    test: Batches
    outliers: dict[str, Batches]
    for_rivals: Batches  # other outliers, on which rivals choose their settings


class TextClassifier(nn.Module):
    """A linear head on the mean of the tokens, which is how this encoder was trained to be used."""

    def __init__(self, encoder: Any, classes: int) -> None:
        super().__init__()
        self.encoder, self.head = encoder, nn.Linear(encoder.config.hidden_size, classes)

    def embed(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """The features."""
        tokens: Tensor = self.encoder(input_ids, attention_mask).last_hidden_state
        real = attention_mask[:, :, None]
        return (tokens * real).sum(dim=1) / real.sum(dim=1)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Any:
        """The logits."""
        return self.head(self.embed(input_ids, attention_mask))


class ImageClassifier(nn.Module):
    """A linear head on the class token, for pixels in [0, 1] that are first scaled to `size`."""

    def __init__(self, encoder: Any, classes: int, size: int) -> None:
        super().__init__()
        self.encoder, self.head = encoder, nn.Linear(encoder.config.hidden_size, classes)
        self.size = size

    def embed(self, pixels: Tensor) -> Any:
        """The features."""
        mean, deviation = pixels.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
        scaled = functional.interpolate(pixels, self.size, mode="bicubic")
        return self.encoder((scaled - mean[:, None, None]) / deviation[:, None, None]).pooler_output

    def forward(self, pixels: Tensor) -> Any:
        """The logits."""
        return self.head(self.embed(pixels))


def text(profile: str, seed: int, device: torch.device) -> Task:
    """CLINC150 with MiniLM; in the quick profile, made-up queries and an untrained encoder."""
    import transformers

    if profile == "quick":
        with seeded(seed):
            config = transformers.BertConfig(vocab_size=200, intermediate_size=96, **_TINY)  # type: ignore[arg-type]
            encoder = transformers.BertModel(config)
            sizes = {"train": 1200, "val": 600, "test": 600, "oos_test": 300, "oos_val": 100}
            parts = {name: _made_up(size, name.startswith("oos")) for name, size in sizes.items()}
        titles = "made-up queries (synthetic)", "an untrained BERT of 2 blocks"
    else:
        encoder, tokenizer = pretrained(TEXT), pretrained(TEXT, "AutoTokenizer")
        parts = {name: _tokenized(tokenizer, *pair) for name, pair in intents.read().items()}
        titles = "CLINC150", TEXT
    with seeded(seed):
        network = TextClassifier(encoder, 1 + max(int(y.max()) for _, y in parts["train"]))
    unknown = {"out of scope": parts["oos_test"]}
    inliers = parts["train"], parts["val"], parts["test"]
    return _task(titles, network.to(device), *inliers, unknown, parts["oos_val"])


def images(profile: str, seed: int, device: torch.device) -> Task:
    """CIFAR-10 with DINOv2; in the quick profile, MNIST digits and an untrained encoder."""
    import transformers

    data = datasets.images("mnist" if profile == "quick" else "cifar10", profile)
    train, test, others, size = _IMAGES[profile]
    with seeded(seed):
        if profile == "quick":
            config = transformers.Dinov2Config(image_size=28, patch_size=14, **_TINY)  # type: ignore[arg-type]
            encoder, name = transformers.Dinov2Model(config), "an untrained DINOv2 of 2 blocks"
        else:
            encoder, name = pretrained(VISION), f"{VISION} at {size} pixels"
        network = ImageClassifier(encoder, data.outputs, size).to(device)

    def batched(x: Tensor, y: Tensor, rows: int | None) -> Batches:
        pieces = zip(x[:rows].expand(-1, 3, -1, -1).split(128), y[:rows].split(128), strict=True)
        return [({"pixels": pixels}, labels) for pixels, labels in pieces]

    sets = outliers.evaluated(data, profile, seed)
    unknown = {name: batched(x, -torch.ones(len(x)).long(), others) for name, x in sets.items()}
    parts = batched(*data.train, train), batched(*data.validation, test), batched(*data.test, test)
    used = sum(len(y) for _, y in parts[0])
    title = data.title if used == len(data.train[0]) else f"{data.title} ({used:,} training images)"
    strange = outliers.for_rivals(data, profile, seed)
    tuning = batched(strange, -torch.ones(len(strange)).long(), None)
    return _task((title, name), network, *parts, unknown, tuning)


# Training images, test images, those of each outlier set, and their side in pixels.
_IMAGES: dict[str, tuple[int | None, int | None, int | None, int]] = {
    "quick": (None, None, 300, 28),
    "cpu": (4000, 1500, 750, 70),
    "paper": (None, None, None, 224),
}


def pretrained(name: str, kind: str = "AutoModel") -> Any:
    """One of the three models from the hub, or its tokenizer, by that class of `transformers`."""
    import transformers

    transformers.logging.disable_progress_bar()
    try:
        loader = getattr(transformers, kind)
        return loader.from_pretrained(name, revision=_REVISIONS[name], use_safetensors=True)
    except OSError as error:
        raise OSError(
            f"{name} could not be downloaded from huggingface.co ({error}). Try again, or use the "
            "quick profile, which needs no download."
        ) from error


def _tokenized(tokenizer: Any, texts: list[str], labels: list[int]) -> Batches:
    """Texts of similar length share a batch, so that little of it is padding."""
    order, batches = torch.tensor([*map(len, texts)]).argsort(stable=True), []
    for rows in order.split(128):
        found = tokenizer([texts[row] for row in rows], padding=True, return_tensors="pt")
        inputs = {name: found[name] for name in ("input_ids", "attention_mask")}
        batches.append((inputs, torch.tensor(labels)[rows]))
    return batches


def _made_up(rows: int, unknown: bool) -> Batches:
    """Each of 10 topics has 10 words of its own, and all share 50. Outliers have other topics."""
    topics, lengths = torch.randint(5 if unknown else 10, (rows,)), torch.randint(6, 13, (rows, 1))
    own = 50 + 100 * unknown + 10 * topics[:, None] + torch.randint(10, (rows, 12))
    words = own.where(torch.rand(rows, 12) < 0.6, torch.randint(1, 50, (rows, 12)))
    real = (torch.arange(12) < lengths).long()
    pieces = zip((words * real).split(128), real.split(128), topics.split(128), strict=True)
    return [({"input_ids": ids, "attention_mask": mask}, y) for ids, mask, y in pieces]


def _task(titles: tuple[str, str], network: Any, *data: Any) -> Task:
    """Fit the head by logistic regression, at scikit-learn's default strength."""
    from sklearn.linear_model import LogisticRegression

    device = network.eval().requires_grad_(False).head.weight.device
    features = [network.embed(**{k: v.to(device) for k, v in x.items()}) for x, _ in data[0]]
    labels = torch.cat([y for _, y in data[0]])
    regression = LogisticRegression(max_iter=1000, tol=1e-6)  # so that rounding cannot steer it
    fitted = regression.fit(torch.cat(features).cpu().double(), labels)
    weights = {"weight": torch.tensor(fitted.coef_), "bias": torch.tensor(fitted.intercept_)}
    network.head.load_state_dict(weights)
    return Task(titles[0], f"{titles[1]}, with a linear head", network, *data)
