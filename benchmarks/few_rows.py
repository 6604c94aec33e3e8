"""`rgpr.fit` on a pretrained network and a few unlabelled rows, beside the nearest neighbour.

    python benchmarks/few_rows.py PHOTOS

PHOTOS holds ImageNet photographs in any subfolders, each named after its WordNet number, as those
of github.com/ajschumacher/imagen are. Animals and objects take turns as inliers and outliers. For
MiniLM the inliers are CLINC150's queries of 30 intents, and the outliers those of the others.

Each network runs once. The models are then fitted on a table of its features, with its own head if
it has one, since only the features count where the data lack most of a head's classes.
"""

import argparse
from pathlib import Path

import pandas as pd
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torchvision.transforms import v2

import rgpr
from rgpr.paper.data import intents
from rgpr.paper.networks import pretrained, probes

ANIMALS = range(1_317_541, 2_666_000)  # WordNet numbers
SEEDS = range(5)
PREPARE = v2.Compose(
    [
        v2.Resize(154),
        v2.CenterCrop(154),
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
)


def features(encoder: nn.Module, data: object) -> Tensor:
    """As `likelihood=None` reads them."""
    return rgpr.PointEstimate(encoder, None).predict(data, batch_size=25).mean.float()


def compare(table: Tensor, head: nn.Module | None, inlying: Tensor) -> dict[int, pd.Series]:
    """For each number of rows, the mean AUROCs in % over the seeds."""
    network = nn.Sequential(nn.Embedding.from_pretrained(table), head or nn.Identity())
    inliers, outliers, unit = (
        inlying.nonzero()[:, 0],
        (~inlying).nonzero()[:, 0],
        functional.normalize(table),
    )
    found = {}
    for size in sorted({min(size, int(0.7 * len(inliers))) for size in (100, 300, 1000)}):
        scores = []
        for seed in SEEDS:
            order = torch.randperm(len(inliers), generator=torch.Generator().manual_seed(seed))
            given, test = inliers[order].tensor_split([size])
            likelihood = None if head is None else "classification"
            model = rgpr.fit(network, validation=given, likelihood=likelihood, seed=seed)
            familiarity = {
                "rgpr.fit": lambda rows, model=model: -model.predict(rows).novelty,
                "1-NN, all rows": lambda rows, bank=given: (unit[rows] @ unit[bank].T).amax(1),
                # It needs held-out rows too, if it is to give p-values.
                "1-NN, 5/8 of them": lambda rows, bank=given[: size * 5 // 8]: (
                    unit[rows] @ unit[bank].T
                ).amax(1),
            }
            scores.append(
                {k: rgpr.metrics.auroc(f(test), f(outliers)) for k, f in familiarity.items()}
            )
        found[size] = 100 * pd.DataFrame(scores).mean()
    return found


def main() -> None:
    """Print one line for each network, kind of inlier and number of rows."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    paths = sorted(parser.parse_args().photos.rglob("n*.jpg"))
    images = torch.stack([PREPARE(Image.open(path).convert("RGB")) for path in paths])
    animal = torch.tensor([int(path.name[1:9]) in ANIMALS for path in paths])
    resnet = pretrained.timm_classifier()
    head, resnet.fc = resnet.fc, nn.Identity()
    tables = {
        "ResNet-18": (features(resnet, images), head),
        "DINOv2": (features(probes.pretrained(probes.VISION), images), None),
    }
    rows = {}
    for network, (table, head) in tables.items():
        for kind, inlying in {"animals": animal, "objects": ~animal}.items():
            rows |= {(network, kind, n): s for n, s in compare(table, head, inlying).items()}
    texts, labels = intents.read()["test"]
    tokens = probes.pretrained(probes.TEXT, "AutoTokenizer")(
        texts, padding=True, return_tensors="pt"
    )
    chosen = sorted(set(labels))[::5]
    table, inlying = (
        features(probes.pretrained(probes.TEXT), tokens),
        torch.tensor([label in chosen for label in labels]),
    )
    rows |= {("MiniLM", "30 intents", n): s for n, s in compare(table, None, inlying).items()}
    print(pd.DataFrame(rows).T.round(1).to_string())


if __name__ == "__main__":
    main()
