"""A pretrained network, and unlabelled rows of which some count as inliers."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms import v2

import rgpr
from rgpr_lab.data import datasets, intents
from rgpr_lab.data.sources import MissingDataError
from rgpr_lab.experiments.environment import data_folder
from rgpr_lab.networks import pretrained, probes, recipes
from rgpr_lab.networks.activations import features_and_logits
from rgpr_lab.results import Run

_ANIMALS = range(1_317_541, 2_666_000)  # their numbers in WordNet
_SIDE = 154  # in pixels: eleven of DINOv2's patches


class Problem(NamedTuple):
    """The rows and the network. `head` is its last layer, or None if it is an encoder."""

    title: str
    network_title: str
    network: nn.Module
    head: nn.Module | None
    rows: Any
    groups: dict[str, Tensor]  # each in turn is the inliers: a boolean for each row

    def features(self) -> Tensor:
        """What the head reads, or what the encoder returns."""
        if self.head is None:
            return rgpr.PointEstimate(self.network, None).predict(self.rows).mean.float().cpu()
        return features_and_logits(self.network, self.rows)[0].cpu()


def problem(task: str, run: Run) -> Problem:
    """The task "classifier", "encoder" or "text". The quick profile has digits for all three."""
    if run.profile.name == "quick":
        data, recipe = datasets.images("mnist", "quick"), run.profile.recipe("mnist", seed=run.seed)
        network, (x, y) = recipes.trained(recipe, data, run.device), data.test
        head = network.get_submodule("head")
        return Problem(data.title, recipe.title, network, head, x, {"the digits 0 to 2": y < 3})
    if task == "text":
        texts, labels = intents.read()["test"]
        tokenizer = probes.pretrained(probes.TEXT, "AutoTokenizer")
        tokens = tokenizer(texts, padding=True, return_tensors="pt")
        rows, network = torch.utils.data.StackDataset(**tokens), probes.pretrained(probes.TEXT)
        groups = {"30 of the intents": torch.tensor(labels) % 5 == 0}
        return Problem("CLINC150", probes.TEXT, network.to(run.device), None, rows, groups)
    images, animal = _photographs()
    if task == "encoder":
        name, network, last = probes.VISION, probes.pretrained(probes.VISION), None
    else:
        name, network = pretrained.HUB_MODEL, pretrained.timm_classifier().eval()
        last = network.get_submodule("fc")
    titles = f"{len(images):,} ImageNet photographs", f"{name} at {_SIDE} pixels"
    groups = {"animals": animal, "objects": ~animal}
    return Problem(*titles, network.to(run.device), last, images, groups)


def _photographs() -> tuple[Tensor, Tensor]:
    """The images, and whether each shows an animal. A file's name starts with its number."""
    folder = data_folder() / "photos"
    paths = sorted(folder.rglob(f"n{'[0-9]' * 8}*.jpg"), key=lambda path: path.name)
    if not paths:
        raise MissingDataError(
            f"There are no ImageNet photographs in {folder}, and they are never downloaded. Copy "
            f"the folder imagen of github.com/ajschumacher/imagen to {folder}."
        )
    scaled = [v2.Resize(_SIDE), v2.CenterCrop(_SIDE), *pretrained.TO_TENSOR]
    prepare = v2.Compose([*scaled, v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])])
    images = torch.stack([prepare(Image.open(path).convert("RGB")) for path in paths])
    return images, torch.tensor([int(path.name[1:9]) in _ANIMALS for path in paths])
