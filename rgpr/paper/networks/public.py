"""Y. Idelbayev's fully trained CIFAR-10 ResNets (BSD licence), downloaded by checksum."""

from __future__ import annotations

import io
from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional

from rgpr.paper.data import sources
from rgpr.paper.networks.architectures import convolution

_ADDRESS = "akamaster/pytorch_resnet_cifar10/d5489e8995e81e91ce6b1d69dcc98ad579b0b153/"
FILES = {"resnet20": "resnet20-12fca82f.th", "resnet56": "resnet56-4bfd9763.th"}


class _Normalise(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        mean, deviation = x.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
        return x.sub(mean[:, None, None]).div(deviation[:, None, None])


class _Block(nn.Module):
    """He et al.'s block for CIFAR, whose shortcut has no weights."""

    def __init__(self, fan_in: int, fan_out: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = (
            convolution(fan_in, fan_out, 3, fan_out // fan_in),
            nn.BatchNorm2d(fan_out),
        )
        self.conv2, self.bn2 = convolution(fan_out, fan_out, 3), nn.BatchNorm2d(fan_out)
        self._added = (fan_out - fan_in) // 2  # channels of zeros, on each side

    def forward(self, x: Tensor) -> Tensor:
        branch: Tensor = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        if self._added:
            x = functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self._added, self._added))
        return (branch + x).relu_()


def title(name: str) -> str:
    """The network's name in tables and figures."""
    return f"public ResNet-{name.removeprefix('resnet')}, fully trained"


def trained(name: str, device: torch.device) -> nn.Module:
    """One of `FILES`, in eval mode, for pixels in [0, 1]."""
    blocks = (int(name.removeprefix("resnet")) - 2) // 6
    layers = {"normalise": _Normalise(), "conv1": convolution(3, 16, 3), "bn1": nn.BatchNorm2d(16)}
    layers["relu"] = nn.ReLU()
    for number, width in enumerate([16, 32, 64], 1):
        rest = (_Block(width, width) for _ in range(blocks - 1))
        layers[f"layer{number}"] = nn.Sequential(_Block(max(16, width // 2), width), *rest)
    layers |= {
        "pool": nn.AdaptiveAvgPool2d(1),
        "flatten": nn.Flatten(),
        "linear": nn.Linear(64, 10),
    }
    network = nn.Sequential(OrderedDict(layers))
    content = sources.download(FILES[name], f"{_ADDRESS}pretrained_models/{FILES[name]}")
    # A pickle, but one whose checksum has just been compared, and of which only tensors are built.
    weights = torch.load(io.BytesIO(content), weights_only=True, map_location="cpu")["state_dict"]
    network.load_state_dict({key.removeprefix("module."): v for key, v in weights.items()})
    return network.to(device).eval()
