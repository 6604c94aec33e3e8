"""Predictions and data whose truth is known, without a network where none is needed."""

import torch
from torch import nn

import rgpr
from rgpr.calibrating import calibration


def predicted(logits, novelty=None, held_out=None):
    logits = logits.double()
    novelty = torch.randn(len(logits)) if novelty is None else novelty
    more = {} if held_out is None else {"_calibration": held_out}
    probs, zeros = logits.softmax(dim=1), torch.zeros_like(logits)
    return rgpr.Prediction(logits, zeros, zeros[:, 0], probs, _novelty=novelty.double(), **more)


def calibrated(logits, labels, novelty=None, owners=None):
    owners = torch.arange(len(logits)) if owners is None else owners
    return calibration(predicted(logits, novelty), labels, owners, ignored=-100, detects=True)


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
