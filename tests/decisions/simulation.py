"""Models and data whose truth is known."""

import copy
import functools

import torch
from torch import nn

import rgpr


def calibrated(logits, labels=None):
    """A model whose inputs are the logits themselves. Its novelty is 1 − their confidence."""
    model = copy.deepcopy(_identity(logits.shape[1]))
    return model.calibrate(logits if labels is None else (logits, labels))


@functools.cache
def _identity(size):
    far = 1e3 + torch.arange(9.0 * size).view(9, size)  # so that no other row is a training row
    return rgpr.RGPR(rgpr.PointEstimate(nn.Identity()), variance=0.0).fit(far)


def with_novelty(labels, novelty, size):
    """Logits that give these labels, and whose doubt rises with `novelty`, which is below 49."""
    doubt = (50 + novelty.double()) / 200
    return torch.eye(size).double()[labels] * ((size - 1) * (1 / doubt - 1)).log()[:, None]


def identity_tagger(size):
    tagger = nn.Linear(size, size)
    tagger.weight.data, tagger.bias.data = torch.eye(size), torch.zeros(size)
    return tagger


def classes(rows, shares, apart=2.5, ties=False):
    """Logits of Bayes' rule for Gaussian classes, and the labels."""
    shares = torch.as_tensor(shares).float()
    labels = torch.multinomial(shares, rows, replacement=True)
    x = apart * torch.eye(len(shares))[labels] + torch.randn(rows, len(shares))
    return apart * (x.round() if ties else x) + shares.log(), labels


def trained(x, y, outputs, steps=80, width=32, **options):
    network = nn.Sequential(nn.Linear(x.shape[1], width), nn.ReLU(), nn.Linear(width, outputs))
    loss = nn.functional.mse_loss if y.is_floating_point() else nn.functional.cross_entropy
    loss, optimizer = options.pop("loss", loss), torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(network(x), y, **options).backward()
        optimizer.step()
    return network.requires_grad_(False)
