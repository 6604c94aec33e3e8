"""Fully trained public networks, downloaded by checksum.

The ResNets are Y. Idelbayev's (BSD licence), and the DenseNets Y. Sun and Y. Li's (MIT licence).
"""

from __future__ import annotations

import io
from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional

from rgpr_lab.data import sources
from rgpr_lab.networks.architectures import convolution

_RESNETS = "akamaster/pytorch_resnet_cifar10/d5489e8995e81e91ce6b1d69dcc98ad579b0b153"
_DENSENETS = "deeplearning-wisc/dice/8acfb8d52eee997a7bf6f9d17ff5363fd91ba47b/checkpoints"
_LAST = "densenet/checkpoint_100.pth.tar"
FILES = {  # by the architecture and the data set: the file's name here, and its address
    ("resnet20", "cifar10"): ("resnet20-12fca82f.th", f"{_RESNETS}/pretrained_models/{{}}"),
    ("resnet56", "cifar10"): ("resnet56-4bfd9763.th", f"{_RESNETS}/pretrained_models/{{}}"),
    ("densenet100", "cifar10"): ("densenet-cifar10.pth.tar", f"{_DENSENETS}/CIFAR-10/{_LAST}"),
    ("densenet100", "cifar100"): ("densenet-cifar100.pth.tar", f"{_DENSENETS}/CIFAR-100/{_LAST}"),
}
NAMES = {"resnet20": "ResNet-20", "resnet56": "ResNet-56", "densenet100": "DenseNet-BC-100"}
_GROWTH = 12  # channels that each unit of a DenseNet adds


class _Normalise(nn.Module):
    def __init__(self, mean: list[float], deviation: list[float]) -> None:
        super().__init__()
        self._values = [mean, deviation]

    def forward(self, x: Tensor) -> Tensor:
        mean, deviation = x.new_tensor(self._values)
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


class _Unit(nn.Module):
    """A DenseNet's unit, which appends its result to its input."""

    def __init__(self, fan_in: int) -> None:
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(fan_in), convolution(fan_in, 4 * _GROWTH, 1)
        self.bn2, self.conv2 = nn.BatchNorm2d(4 * _GROWTH), convolution(4 * _GROWTH, _GROWTH, 3)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, self.conv2(self.bn2(self.conv1(self.bn1(x).relu_())).relu_())], dim=1)


def title(name: str) -> str:
    """The network's name in tables and figures."""
    return f"public {NAMES[name]}, fully trained"


def check(name: str, dataset: str) -> None:
    """Refuse a data set that the network was not trained on."""
    if (name, dataset) not in FILES:
        valid = " or ".join(data for each, data in FILES if each == name)
        raise ValueError(f"The public {NAMES[name]} is for dataset {valid}.")


def trained(name: str, dataset: str, device: torch.device) -> nn.Module:
    """One of `FILES`, in eval mode, for pixels in [0, 1]."""
    file, address = FILES[name, dataset]
    content = sources.download(file, address.format(file))
    # A pickle, but one whose checksum has just been compared, and of which only tensors are built.
    weights = torch.load(io.BytesIO(content), weights_only=True, map_location="cpu")["state_dict"]
    classes = int(dataset.removeprefix("cifar"))
    network = _densenet(classes) if name == "densenet100" else _resnet(int(name[-2:]))
    network.load_state_dict({key.removeprefix("module."): v for key, v in weights.items()})
    # With the channels last in memory, the DenseNet is half as fast again on a CPU.
    return network.to(device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload, no-any-return]


def _resnet(depth: int) -> nn.Module:
    normalise = _Normalise([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    layers = {"normalise": normalise, "conv1": convolution(3, 16, 3), "bn1": nn.BatchNorm2d(16)}
    layers["relu"] = nn.ReLU()
    for number, width in enumerate([16, 32, 64], 1):
        rest = (_Block(width, width) for _ in range((depth - 2) // 6 - 1))
        layers[f"layer{number}"] = nn.Sequential(_Block(max(16, width // 2), width), *rest)
    return _named(**layers, **_pooling(), linear=nn.Linear(64, 10))


def _densenet(classes: int) -> nn.Module:
    width, normalise = 2 * _GROWTH, _Normalise([0.4914, 0.4822, 0.4465], [0.2023, 0.1994, 0.2010])
    layers = {"normalise": normalise, "conv1": convolution(3, width, 3)}
    for number in (1, 2, 3):
        units = nn.Sequential(*(_Unit(width + i * _GROWTH) for i in range(16)))
        layers[f"block{number}"], width = _named(layer=units), width + 16 * _GROWTH
        end = {"bn1": nn.BatchNorm2d(width), "relu": nn.ReLU(inplace=True)}
        if number < 3:
            halving = convolution(width, width // 2, 1)
            layers[f"trans{number}"], width = (
                _named(**end, conv1=halving, pool=nn.AvgPool2d(2)),
                width // 2,
            )
    return _named(**layers, **end, **_pooling(), fc=nn.Linear(width, classes))


def _pooling() -> dict[str, nn.Module]:
    return {"pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten()}


def _named(**layers: nn.Module) -> nn.Module:
    return nn.Sequential(OrderedDict(layers))
