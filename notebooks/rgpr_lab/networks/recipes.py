"""Training a network from a recipe: cached, resumable by epoch, and safe for parallel jobs."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import safetensors.torch
import torch
from filelock import FileLock
from torch import Tensor, nn
from torch.nn import functional

from rgpr_lab.data.datasets import Pair, Splits
from rgpr_lab.experiments import devices, environment
from rgpr_lab.experiments.devices import sent
from rgpr_lab.experiments.files import write_atomically
from rgpr_lab.networks import architectures, noise, training
from rgpr_lab.networks.weights import digest

_VERSION = 1  # part of the cache key: raise it when the same recipe would train differently


@dataclass(frozen=True)
class Recipe:
    """Everything but the data that decides a trained network's weights."""

    architecture: str  # "mlp", "resnet18" or "densenet121"; "lenet" in a LeNetRecipe
    width: int
    epochs: int
    optimizer: str = "adam"  # or "sgd", with momentum 0.9
    lr: float = 1e-3
    schedule: str = "cosine"  # after a linear warm-up; "constant"; "steps": ÷ 10 at 50, 75, 90 %
    weight_decay: float = 5e-4
    batch_size: int = 128
    shift: int = 0  # padded crops, by up to this many pixels
    flip: bool = False
    dropout: float = 0.0  # not for ResNet-18 and DenseNet
    depth: int = 2  # hidden layers; MLP only
    bfloat16: bool = False  # mixed precision, on devices that have instructions for it
    seed: int = 0

    @property
    def title(self) -> str:
        """The network's name in tables and figures."""
        name = {
            "mlp": f"MLP {self.depth}×{self.width}",
            "resnet18": f"ResNet-18 of width {self.width}",
            "densenet121": f"DenseNet-BC-121 of growth {self.width}",
        }[self.architecture]
        return f"{name}, {self.epochs} epochs"

    def build(self, data: Splits) -> nn.Module:
        """The untrained network."""
        with training.seeded(self.seed):
            if self.architecture == "mlp":
                hidden = [self.width] * self.depth
                return architectures.mlp(data.train[0].shape[1], *hidden, data.outputs)
            builders = {
                "resnet18": architectures.resnet18,
                "densenet121": architectures.densenet121,
            }
            return builders[self.architecture](data.outputs, self.width)

    def rate(self, progress: float) -> float:
        """The learning rate once the fraction `progress` of all steps is done."""
        if self.schedule == "constant":
            return self.lr
        if self.schedule == "steps":
            return self.lr / 10.0 ** sum(progress >= mark for mark in (0.5, 0.75, 0.9))
        if progress < 0.1:
            return self.lr * (0.1 + 9 * progress)
        return self.lr * (1 + math.cos(math.pi * (progress - 0.1) / 0.9)) / 2

    def augmented(self, x: Tensor) -> Tensor:
        """A batch of training inputs, changed at random."""
        return noise.augment(x, self.shift, self.flip)

    def loss(self, network: nn.Module, x: Tensor, y: Tensor, rows: int) -> Tensor:
        """What training minimises, on one batch out of `rows` examples."""
        outputs, y = network(x).float(), sent(y, x.device)
        if y.is_floating_point():
            return functional.mse_loss(outputs[:, 0], y)
        return functional.cross_entropy(outputs, y)

    def validation_nll(self, network: nn.Module, data: Splits) -> float | None:
        """A point of the learning curve, for a recipe that keeps one."""
        return None

    def describe(self, data: Splits) -> str:
        """The recipe and its training data, as JSON."""
        whole = asdict(self) | {"data": data.train_fingerprint, "version": _VERSION}
        return json.dumps(whole, sort_keys=True)

    def file_name(self, data: Splits) -> str:
        """The name of the trained network's file, which any change of recipe or data changes."""
        key = hashlib.sha256(self.describe(data).encode()).hexdigest()[:12]
        return f"{data.name}-{self.architecture}-{key}.safetensors"


@dataclass(frozen=True)
class LeNetRecipe(Recipe):
    """The RGPR paper's LeNet, which has no BatchNorm, and sees only half of its images cropped."""

    batch_norm: bool = False
    cropped: float = 0.5

    @property
    def title(self) -> str:
        """The network's name in tables and figures."""
        name = f"LeNet {self.width}-{2 * self.width}-{self.width**2}"
        norm = " with BatchNorm" if self.batch_norm else ""
        dropout = f", dropout {self.dropout}" if self.dropout else ""
        return f"{name}{norm}{dropout}, {self.epochs} epochs"

    def build(self, data: Splits) -> nn.Module:
        """The untrained network."""
        with training.seeded(self.seed):
            return architectures.lenet(data.outputs, self.width, self.dropout, self.batch_norm)

    def augmented(self, x: Tensor) -> Tensor:
        """A batch of training images, some of which are cropped."""
        chosen = sent(torch.rand(len(x), 1, 1, 1) < self.cropped, x.device)
        return torch.where(chosen, super().augmented(x), x)


def trained(recipe: Recipe, data: Splits, device: torch.device) -> nn.Module:
    """Return the recipe's network in eval mode: committed, cached, or trained now.

    Weights always pass through half precision, so all three routes give the same network.
    """
    network = recipe.build(data)
    network.load_state_dict(_read(_file(recipe, data, device)))
    return placed(network, device).eval()


def train_once(network: nn.Module, data: Pair, settings: str, train: Callable[[], None]) -> None:
    """For a network without a recipe: call `train`, unless the cache has the weights it gives."""

    def write(path: Path) -> None:
        train()
        _write(path, network.state_dict())

    key = digest({"inputs": data[0], "targets": data[1]}, f"{network} {settings} {_VERSION}")
    network.load_state_dict(_read(_cached(f"{key[:12]}.safetensors", write)))


def learning_curve(recipe: Recipe, data: Splits, device: torch.device) -> list[float]:
    """The recipe's `validation_nll` after each epoch."""
    with safetensors.safe_open(_file(recipe, data, device), framework="pt") as file:
        return [*json.loads((file.metadata() or {}).get("curve", "[]"))]


def placed(network: nn.Module, device: torch.device) -> nn.Module:
    """Move `network`, and store its filters channels last, in which order they run faster.

    In that order, torch 2.14 on a CPU crashes in the backward pass of a strided 1 × 1 convolution
    that has fewer channels than fit in a vector register. Such a network keeps the usual order.
    """
    pointwise = [m for m in network.modules() if isinstance(m, nn.Conv2d) and m.weight.size(2) == 1]
    if any(m.stride != (1, 1) and m.in_channels < 16 for m in pointwise):
        return network.to(device)
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return network


def _file(recipe: Recipe, data: Splits, device: torch.device) -> Path:
    path = environment.COMMITTED_NETWORKS / recipe.file_name(data)
    return path if path.exists() else _cached(path.name, partial(_train, recipe, data, device))


def _cached(name: str, write: Callable[[Path], None]) -> Path:
    """The cache's file of this name. If it is missing, one job writes it while the others wait."""
    path = environment.cache_folder() / "networks" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            write(path)
    return path


def _read(path: Path) -> dict[str, Tensor]:
    """The tensors, if they match the file's checksum, or that in the list beside it."""
    listed = path.with_name("SHA256SUMS")
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            expected = (file.metadata() or {}).get("checksum")
        content = path.read_bytes()
        tensors = safetensors.torch.load(content)
        line = f"{hashlib.sha256(content).hexdigest()}  {path.name}"
        whole = expected == digest(tensors) or (listed.exists() and line in listed.read_text())
    except safetensors.SafetensorError:
        whole = False
    if not whole:
        committed = path.parent == environment.COMMITTED_NETWORKS
        remedy = "Restore it with git checkout." if committed else "Delete it to train again."
        raise ValueError(f"{path} is truncated or damaged, or has no checksum. {remedy}")
    return tensors


def _write(path: Path, tensors: dict[str, Tensor], **metadata: str) -> None:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    content = safetensors.torch.save(tensors, metadata | {"checksum": digest(tensors)})
    write_atomically(path, content)


@contextmanager
def _without_subnormals() -> Iterator[None]:
    """Treat floats below 1e-38 as 0 on this thread.

    Weight decay takes unused weights down there, where some processors are many times slower.
    """
    flushed = (torch.tensor(1e-38) / 10).item() == 0
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(flushed)


@_without_subnormals()
def _train(recipe: Recipe, data: Splits, device: torch.device, path: Path) -> None:
    network = placed(recipe.build(data), device).train()
    parameters, decay = list(network.parameters()), recipe.weight_decay
    optimizer: torch.optim.Optimizer = (
        torch.optim.SGD(parameters, recipe.lr, momentum=0.9, weight_decay=decay, foreach=True)
        if recipe.optimizer == "sgd"
        else torch.optim.Adam(parameters, recipe.lr, weight_decay=decay, foreach=True)
    )
    checkpoint = path.with_suffix(".checkpoint")
    start, curve = _resume(checkpoint, network, optimizer) if checkpoint.exists() else (0, [])
    rows = len(data.train[0])
    per_epoch = rows // recipe.batch_size + (rows % recipe.batch_size > 1)
    steps = iter(range(start * per_epoch, recipe.epochs * per_epoch))
    mixed = recipe.bfloat16 and devices.has_fast_bfloat16(device)

    def loss(x: Tensor, y: Tensor) -> Tensor:
        optimizer.param_groups[0]["lr"] = recipe.rate(next(steps) / (recipe.epochs * per_epoch))
        x = recipe.augmented(x)
        masks = noise.MasksFromCpu() if recipe.dropout else nullcontext()
        with torch.autocast(device.type if mixed else "cpu", torch.bfloat16, enabled=mixed), masks:
            return recipe.loss(network, x, y, rows)

    def save_checkpoint(done: int) -> None:
        if (nll := recipe.validation_nll(network, data)) is not None:
            curve.append(nll)
        tensors = {f"network/{name}": value for name, value in network.state_dict().items()}
        for index, state in optimizer.state_dict()["state"].items():
            tensors |= {f"{index}/{name}": value for name, value in state.items()}
        tensors["epochs/curve"] = torch.tensor(curve, dtype=torch.float64)
        _write(checkpoint, tensors | {"epochs/done": torch.tensor(done)})

    training.train(
        loss,
        optimizer,
        (data.train[0].to(device), data.train[1]),  # checking labels there would stop the device
        range(start, recipe.epochs),
        seed=recipe.seed,
        batch_size=recipe.batch_size,
        label=f"Training {recipe.title}",
        # An MLP's epoch takes less time than writing its checkpoint.
        after_epoch=(lambda done: None) if recipe.architecture == "mlp" else save_checkpoint,
    )
    precision = "bfloat16" if mixed else "float32"
    _write(
        path,
        network.half().state_dict(),
        recipe=recipe.describe(data),
        data=data.title,
        curve=json.dumps(curve),
        trained_with=f"torch {torch.__version__}, {device.type}, {precision}",
    )
    checkpoint.unlink(missing_ok=True)


def _resume(
    checkpoint: Path, network: nn.Module, optimizer: torch.optim.Optimizer
) -> tuple[int, list[float]]:
    groups: dict[str, dict[str, Tensor]] = {}
    for key, value in _read(checkpoint).items():
        group, name = key.split("/")
        groups.setdefault(group, {})[name] = value
    network.load_state_dict(groups.pop("network"))
    epochs = groups.pop("epochs")
    state = {int(index): values for index, values in groups.items()}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    return int(epochs["done"]), epochs.get("curve", torch.zeros(0)).tolist()
