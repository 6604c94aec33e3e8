"""The convolutional stacks of the CNN+GP poster, at any width. Each ends in flat features."""

from __future__ import annotations

from torch import Tensor, nn
from torch.nn import functional

from rgpr_lab.networks.architectures import ResidualBlock, convolution


def shallow(channels: int, width: int) -> nn.Sequential:
    """LeNet's two convolutions: at width 64, (32, 64) for grey images and (64, 64) for colour."""
    first = width // 2 if channels == 1 else width
    return nn.Sequential(
        nn.Sequential(nn.Conv2d(channels, first, 5, padding=2), nn.MaxPool2d(2), nn.ReLU()),
        nn.Sequential(nn.Conv2d(first, width, 5, padding=2), nn.MaxPool2d(2), nn.ReLU()),
        nn.Flatten(),
    )


class _Subsample(nn.Module):
    """The shortcut of a 6n + 2 ResNet, which has no weights that dropout could cut."""

    def forward(self, x: Tensor) -> Tensor:
        # A slice would lose the gradient's memory layout, which makes a step far slower.
        return functional.pad(functional.avg_pool2d(x, 1, 2), (0, 0, 0, 0, 0, x.shape[1]))


def deep(channels: int, width: int, blocks: int) -> nn.Sequential:
    """A ResNet of 6·`blocks` + 2 layers, whose stages have 1, 2 and 4 times `width` channels."""
    layers: list[nn.Module] = [
        nn.Sequential(convolution(channels, width, 3), nn.BatchNorm2d(width), nn.ReLU())
    ]
    for size in (width, 2 * width, 4 * width):
        stride = 1 if size == width else 2
        first = ResidualBlock(size // stride, size, stride)
        first.shortcut = nn.Identity() if stride == 1 else _Subsample()
        layers.append(
            nn.Sequential(first, *(ResidualBlock(size, size, 1) for _ in range(1, blocks)))
        )
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def alexnet(channels: int, width: int) -> nn.Sequential:
    """Five convolutions in AlexNet's proportions, with BatchNorm; AlexNet's own width is 64."""
    layers = []
    for index, factor in enumerate((1, 3, 6, 4, 4)):
        size, pool = factor * width, [nn.MaxPool2d(2)] * (index in (0, 1, 4))
        layers.append(
            nn.Sequential(convolution(channels, size, 3), *pool, nn.BatchNorm2d(size), nn.ReLU())
        )
        channels = size
    return nn.Sequential(*layers, nn.Flatten())
