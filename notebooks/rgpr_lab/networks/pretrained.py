"""Pretrained backbones, each with the transform that prepares an image for it and a title."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import nn
from torchvision.transforms import v2

from rgpr_lab.data import datasets
from rgpr_lab.data.folders import Transform
from rgpr_lab.experiments.checks import count
from rgpr_lab.networks import recipes
from rgpr_lab.results import Run

HUB_MODEL = "timm/resnet18.a1_in1k"
_REVISION = "491b427b45c94c7fb0e78b5474cc919aff584bbf"
TO_TENSOR = (v2.ToImage(), v2.ToDtype(torch.float32, scale=True))


def small_lenet(run: Run) -> tuple[nn.Module, Transform, str]:
    """The quick profile's LeNet without its head. It needs no download."""
    recipe, data = run.profile.recipe("mnist", seed=run.seed), datasets.images("mnist", "quick")
    network = recipes.trained(recipe, data, run.device)
    network.head = nn.Identity()
    transform = v2.Compose([v2.Grayscale(), v2.Resize((28, 28)), *TO_TENSOR])
    return network, transform, f"{recipe.title}, pretrained on an {data.title}"


def timm_classifier(weights: str = "") -> Any:
    """A timm model from the local folder `weights`, or else ResNet-18 from the hub."""
    import safetensors.torch
    import timm

    folder = Path(weights).expanduser() if weights else _download()
    if not all((folder / name).is_file() for name in ("config.json", "model.safetensors")):
        raise FileNotFoundError(
            f"{folder} needs a config.json and a model.safetensors, as timm saves them. "
            "Pickled weights (.bin, .pth) are never read."
        )
    path = folder / "config.json"
    try:
        network: Any = timm.create_model(f"local-dir:{folder}", pretrained=False)
        safetensors.torch.load_model(network, path := folder / "model.safetensors")
    except (ValueError, safetensors.SafetensorError) as error:
        raise ValueError(
            f"{path} is truncated or damaged ({error}). Delete it, and download or copy it again."
        ) from error
    return network


def timm_backbone(
    weights: str, size: int, device: torch.device
) -> tuple[nn.Module, Transform, str]:
    """The same without its head."""
    size, network = count("image_size", size, minimum=32), timm_classifier(weights)
    network.reset_classifier(0)
    normalise = v2.Normalize(network.pretrained_cfg["mean"], network.pretrained_cfg["std"])
    transform = v2.Compose([v2.Resize(size), v2.CenterCrop(size), *TO_TENSOR, normalise])
    title = f"{Path(weights).name if weights else HUB_MODEL} at {size} pixels"
    return network.to(device).eval(), transform, title


def _download() -> Path:
    from huggingface_hub import hf_hub_download

    try:
        names = "config.json", "model.safetensors"
        files = [hf_hub_download(HUB_MODEL, name, revision=_REVISION) for name in names]
    except OSError as error:
        raise OSError(
            f"{HUB_MODEL} could not be downloaded from huggingface.co ({error}). Put its "
            "config.json and model.safetensors in a folder, and pass that as weights."
        ) from error
    return Path(files[0]).parent


def loading_script(network: nn.Module, size: int, deep_range: tuple[float, float]) -> str:
    """A program that rebuilds this backbone, any head and the transform, and loads its model.

    It reads images as the notebook does. `deep_range` is for those of more than 8 bits.
    """
    backbone, *head = network.children()
    steps = "v2.ToImage(), v2.ToDtype(torch.float32, scale=True)"
    if config := getattr(backbone, "pretrained_cfg", None):
        module, build = (
            "import timm",
            f"timm.create_model({config['architecture']!r}, num_classes=0)",
        )
        normalise = f"v2.Normalize({config['mean']}, {config['std']})"
        steps = f"v2.Resize({size}), v2.CenterCrop({size}), {steps}, {normalise}"
    else:
        width = backbone.get_submodule("block1.0").out_channels
        module, build = (
            "from rgpr_lab.networks.architectures import lenet",
            f"lenet(width={width})",
        )
        build += "\nbackbone.head = torch.nn.Identity()"
        steps = f"v2.Grayscale(), v2.Resize((28, 28)), {steps}"
    layers = "".join(f", torch.nn.Linear({h.in_features}, {h.out_features})" for h in head)
    return f"""import sys

import safetensors.torch
import torch
from torchvision.transforms import v2

import rgpr
from rgpr_lab.data import pictures
{module}

folder = "."  # where the two files are
backbone = {build}
network = torch.nn.Sequential(backbone{layers})
safetensors.torch.load_model(network, f"{{folder}}/your_own_network.safetensors")
model = rgpr.load(f"{{folder}}/your_own_model.safetensors", network)
transform = v2.Compose([{steps}])


def predict(*paths):
    # This turns a photograph upright, and fills in what is transparent.
    images = [transform(pictures.read(path, {deep_range})) for path in paths]
    return model.predict(torch.stack(images)).to_frame().round(2)


# In a notebook, call predict("photo.jpg") in the next cell.
if sys.argv[1:] and "ipykernel" not in sys.modules:
    print(predict(*sys.argv[1:]))"""
