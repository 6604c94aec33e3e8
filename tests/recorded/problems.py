"""Networks and data that are the same on every machine, since nothing in them is trained."""

from typing import NamedTuple

import torch
import transformers
from torch import nn

from tests import zoo

ROWS = 360
SHOWN = 3  # test rows whose predictions are recorded, each at several scales


class Problem(NamedTuple):
    network: nn.Module
    train: tuple
    validation: tuple
    test: object  # inputs alone
    likelihood: str | None


def with_weights(network, seed=0):
    """Draws every weight here, so that another version of a library builds the same network."""
    generator = torch.Generator().manual_seed(seed)
    for name, weights in sorted(network.named_parameters()):
        draw = 2 * torch.rand(weights.shape, generator=generator) - 1
        if "encoder.layer" in name and weights.ndim > 1:  # or all tokens would become alike
            weights.data = draw / weights[0].numel() ** 0.5
        elif weights.ndim > 1:
            weights.data = draw * (6 / weights[0].numel()) ** 0.5
        else:  # a bias, or the factor of a normalisation
            weights.data = 0.2 * draw + name.endswith("weight")
    return network.eval()


def outputs_of(network, x):
    with torch.no_grad():
        found = network(**x) if isinstance(x, dict) else network(x)
    return (found if isinstance(found, torch.Tensor) else found[0]).float()


def targets_for(outputs, likelihood, axis=-1):
    """Drawn around the outputs, so that the network is often right, and sometimes wrong."""
    noise = torch.rand(outputs.shape, generator=torch.Generator().manual_seed(1))
    if likelihood == "regression":
        return outputs + (noise - 0.5) * (0.2 + outputs.abs() / 4)
    if likelihood == "multilabel":
        return noise < outputs.sigmoid()
    if outputs.shape[axis] == 1:
        return (noise < outputs.sigmoid()).long().squeeze(axis)
    return (1.5 * outputs - (-noise.log()).log()).argmax(dim=axis)


def rows_of(x, rows):
    return {name: each[rows] for name, each in x.items()} if isinstance(x, dict) else x[rows]


def scaled(x):
    """Near the data, a little beyond them, and far away. Token ids and masks stay as they are."""
    if isinstance(x, dict):
        return {name: scaled(each) for name, each in x.items()}
    return torch.cat([scale * x if x.is_floating_point() else x for scale in (1, 2, 40)])


def problem(network, x, likelihood="classification", axis=-1, targets=None):
    network = with_weights(network)
    if likelihood and targets is None:
        targets = targets_for(outputs_of(network, x), likelihood, axis)
    train, validation = (
        (rows_of(x, rows), targets[rows]) if likelihood else rows_of(x, rows)
        for rows in (slice(SHOWN, ROWS // 2), slice(ROWS // 2, None))
    )
    return Problem(network, train, validation, scaled(rows_of(x, slice(SHOWN))), likelihood)


def uniform(*shape):
    return 4 * torch.rand(ROWS, *shape, generator=torch.Generator().manual_seed(2)) - 2


def mlp(outputs=3, inputs=5, width=16):
    first = nn.Linear(inputs, 24), nn.BatchNorm1d(24), nn.ReLU(), nn.Dropout(0.05)
    return nn.Sequential(*first, nn.Linear(24, width), nn.ReLU(), nn.Linear(width, outputs))


def table(likelihood="classification", outputs=3):
    return problem(mlp(outputs), uniform(5), likelihood)


def images():
    stages = [nn.Sequential(nn.Conv2d(n, 6, 3), nn.ReLU(), nn.MaxPool2d(2)) for n in (2, 6)]
    return problem(nn.Sequential(*stages, nn.Flatten(), nn.Linear(24, 3)), uniform(2, 14, 14))


def from_zoo(name, likelihood="classification", network=None):
    parts = [zoo.inputs(name, seed=seed) for seed in range(ROWS // zoo.ROWS)]
    x = {key: torch.cat([part[key] for part in parts]) for key in parts[0]}
    return problem(zoo.network(name) if network is None else network, x, likelihood)


def tagger():
    config = zoo.bert().config
    config.num_hidden_layers = 2
    found = from_zoo("bert", network=transformers.BertForTokenClassification(config))
    train, validation = ((x, y.masked_fill(x["attention_mask"] == 0, -100)) for x, y in found[1:3])
    return found._replace(train=train, validation=validation)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(30, 6, padding_idx=0), nn.Linear(8, 3)
        self.gru = nn.GRU(6, 8, batch_first=True)

    def forward(self, ids):
        return self.head(self.gru(self.embedding(ids))[0])


def plain_tagger():
    network = Tagger()
    ids = (7 * uniform(5) + 15).long()
    ids[1::2, 3:] = 0
    tags = targets_for(outputs_of(with_weights(network), ids), "classification")
    tags[:, 0] = -100  # the first tokens repeat, and rounding would decide which are copies
    return problem(network, ids, targets=tags.masked_fill(ids == 0, -100))


def with_an_odd_class():
    """The third class lies apart, and only the validation and test rows have it."""
    network, x = with_weights(mlp()), uniform(5)
    odd = (torch.arange(ROWS) % 7 == 0) & (torch.arange(ROWS) >= ROWS // 2)
    odd[0] = True
    x[odd] = x[odd] / 2 + torch.tensor([4.0, -4.0, 4.0, 4.0, -4.0])
    labels = targets_for(outputs_of(network, x)[:, :2], "classification")
    return problem(network, x, targets=labels.masked_fill(odd, 2))


def segmenter():
    network = nn.Sequential(nn.Conv2d(2, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 3, 1))
    return problem(network, uniform(2, 2, 3), axis=1)


def forecaster():
    return problem(nn.Sequential(mlp(6), nn.Unflatten(1, (3, 2))), uniform(5), "regression")


def masking():
    class Masking(nn.Sequential):
        def forward(self, x):
            ruled_out = (x[:, :1] > 1) & (torch.arange(3) == 2)
            return super().forward(x).masked_fill(ruled_out, -torch.inf)

    return problem(Masking(*mlp()), uniform(5))


def filling():
    class Filling(nn.Sequential):
        def forward(self, x):
            return super().forward(x.nan_to_num(0.5))

    x = uniform(5)
    x[::7, 3] = torch.nan
    return problem(Filling(*mlp()), x)


def with_biased_labels():
    network, x = with_weights(mlp()), uniform(5)
    shifted = outputs_of(network, x) + torch.tensor([3.0, 0.0, -3.0])
    return problem(network, x, targets=targets_for(shifted, "classification"))


def with_wild_and_repeated_rows():
    x = uniform(5)
    x[20, 2], x[30:60] = -9999, x[30]
    return problem(mlp(), x)


def in_precision(dtype):
    found = table()
    return found._replace(network=found.network.to(dtype))


PROBLEMS = {
    "table": table,
    "one logit": lambda: table(outputs=1),
    "many classes": lambda: table(outputs=14),
    "regression": lambda: table("regression"),
    "one output": lambda: table("regression", 1),
    "several labels": lambda: table("multilabel"),
    "no head": lambda: problem(mlp()[:-1], uniform(5), None),
    "linear": lambda: problem(nn.Linear(5, 3), uniform(5)),
    "no last layer": lambda: problem(mlp().append(nn.LeakyReLU(0.5)), uniform(5)),
    "wide table": lambda: problem(mlp(inputs=70), uniform(70)),
    "wide features": lambda: problem(mlp(width=1100), uniform(5)),
    "float64": lambda: in_precision(torch.float64),
    "masked class": masking,
    "gaps": filling,
    "class bias": with_biased_labels,
    "wild rows": with_wild_and_repeated_rows,
    "images": images,
    "odd class": with_an_odd_class,
    "tagger": tagger,
    "plain tagger": plain_tagger,
    "segmenter": segmenter,
    "forecaster": forecaster,
    "text encoder": lambda: from_zoo("bert", None, zoo.bert().bert),
} | {name: lambda name=name: from_zoo(name) for name in zoo.MODELS}
