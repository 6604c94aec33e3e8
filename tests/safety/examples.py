"""Small data and networks for these tests."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

NAMES = ["ant", "bee", "cat", "fox", "elk", "dog"]  # in the order of the logits


def blobs(rows, classes=6):
    y = torch.randint(classes, (rows,))
    return 4 * torch.eye(classes)[y] + torch.randn(rows, classes), y


def blob_network(classes=6):
    """It is right on about 99 % of the blobs, without training."""
    network = nn.Sequential(nn.Linear(classes, classes), nn.ReLU(), nn.Linear(classes, classes))
    for layer in network[::2]:
        layer.weight.data = 1.5 * torch.eye(classes)
        layer.bias.data = torch.zeros(classes)
    return network


def folder(x, y, present=NAMES):
    """Numbered by the alphabet, as a folder of images is."""
    classes = sorted(present)
    rows = [row for row, label in enumerate(y) if NAMES[label] in classes]
    data = TensorDataset(x[rows], torch.tensor([classes.index(NAMES[label]) for label in y[rows]]))
    data.classes = classes
    return data


def trained(network, x, y, steps=40, lr=1e-3):
    optimizer = torch.optim.Adam(network.parameters(), lr)
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(x), y).backward()
        optimizer.step()
    return network


def share(flags):
    return flags.double().mean().item()
