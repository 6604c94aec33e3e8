"""The architectures of the RGPR experiments, at any width."""

from __future__ import annotations

from collections import OrderedDict
from itertools import pairwise

import torch
from torch import Tensor, nn


def _named(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


def mlp(*widths: int) -> nn.Sequential:
    """A ReLU network with these layer widths, from the input to the output."""
    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise(widths):
        layers += [nn.Linear(fan_in, fan_out), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def lenet(
    classes: int = 10, width: int = 32, dropout: float = 0.0, batch_norm: bool = False
) -> nn.Sequential:
    """The RGPR paper's LeNet for 28×28 grey images: 32, 64 and 1,024 units at width 32."""

    def block(fan_in: int, fan_out: int) -> nn.Sequential:
        filters = nn.Conv2d(fan_in, fan_out, 5, padding=2)
        norm = nn.BatchNorm2d(fan_out) if batch_norm else nn.Identity()
        return nn.Sequential(filters, norm, nn.ReLU(), nn.MaxPool2d(2))

    hidden = width**2
    norm = nn.BatchNorm1d(hidden) if batch_norm else nn.Identity()
    return _named(
        block1=block(1, width),
        block2=block(width, 2 * width),
        flatten=nn.Flatten(),
        dropout1=nn.Dropout(dropout),
        hidden=nn.Sequential(nn.Linear(98 * width, hidden), norm, nn.ReLU()),
        dropout2=nn.Dropout(dropout),
        head=nn.Linear(hidden, classes),
    )


def lenet5(classes: int = 10) -> nn.Sequential:
    """The classic LeNet-5 (6 and 16 channels, then 120 and 84 units) for 28×28 grey images."""
    return _named(
        block1=nn.Sequential(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        block2=nn.Sequential(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        flatten=nn.Flatten(),
        classifier=mlp(400, 120, 84, classes),
    )


def convolution(fan_in: int, fan_out: int, size: int, stride: int = 1) -> nn.Conv2d:
    """Same-padded and without a bias, for BatchNorm to follow."""
    return nn.Conv2d(fan_in, fan_out, size, stride, padding=size // 2, bias=False)


class ResidualBlock(nn.Module):
    """Two convolutions beside a shortcut."""

    def __init__(self, fan_in: int, fan_out: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            convolution(fan_in, fan_out, 3, stride),
            nn.BatchNorm2d(fan_out),
            nn.ReLU(inplace=True),
            convolution(fan_out, fan_out, 3),
            nn.BatchNorm2d(fan_out),
        )
        self.shortcut: nn.Module = nn.Identity()
        if stride > 1:
            projection = convolution(fan_in, fan_out, 1, stride)
            self.shortcut = nn.Sequential(projection, nn.BatchNorm2d(fan_out))

    def forward(self, x: Tensor) -> Tensor:
        """The rectified sum of the two."""
        return torch.relu_(self.branch(x) + self.shortcut(x))


def resnet18(classes: int = 10, width: int = 64) -> nn.Sequential:
    """ResNet-18 for 32×32 colour images; its four stages have 1, 2, 4 and 8 times `width`."""

    def stage(fan_in: int, fan_out: int, stride: int) -> nn.Sequential:
        first = ResidualBlock(fan_in, fan_out, stride)
        return nn.Sequential(first, ResidualBlock(fan_out, fan_out, 1))

    return _named(
        stem=nn.Sequential(convolution(3, width, 3), nn.BatchNorm2d(width), nn.ReLU()),
        stage1=stage(width, width, 1),
        stage2=stage(width, 2 * width, 2),
        stage3=stage(2 * width, 4 * width, 2),
        stage4=stage(4 * width, 8 * width, 2),
        pool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        head=nn.Linear(8 * width, classes),
    )


def _activated(channels: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(channels), nn.ReLU(inplace=True)]


class _DenseLayer(nn.Module):
    def __init__(self, fan_in: int, growth: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *_activated(fan_in),
            convolution(fan_in, 4 * growth, 1),
            *_activated(4 * growth),
            convolution(4 * growth, growth, 3),
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, self.branch(x)], dim=1)


def densenet121(classes: int = 10, width: int = 12) -> nn.Sequential:
    """DenseNet-BC-121 for 32×32 colour images, with growth rate `width` and compression 0.5."""
    channels = 2 * width
    layers: dict[str, nn.Module] = {"stem": convolution(3, channels, 3)}
    for number, depth in enumerate((6, 12, 24, 16), start=1):
        block: list[nn.Module] = [_DenseLayer(channels + i * width, width) for i in range(depth)]
        channels += depth * width
        block += _activated(channels)
        if number < 4:
            block += [convolution(channels, channels // 2, 1), nn.AvgPool2d(2)]
            channels //= 2
        layers[f"block{number}"] = nn.Sequential(*block)
    head = nn.Linear(channels, classes)
    return _named(**layers, pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), head=head)
