import os

import pytest
import torch

from rgpr_lab.data import datasets, sources
from rgpr_lab.networks import public

CPU = torch.device("cpu")


def test_a_file_that_fails_its_checksum_is_never_unpickled(tmp_path, monkeypatch):
    monkeypatch.setenv("RGPR_DATA", str(tmp_path))
    monkeypatch.setattr(sources, "RAW_FILES", (tmp_path / "absent").as_uri())
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("it was unpickled"))
    (tmp_path / "downloads").mkdir()
    torch.save({}, tmp_path / "downloads" / public.FILES["resnet20", "cifar10"][0])
    with pytest.raises(sources.MissingDataError, match="truncated or damaged"):
        public.trained("resnet20", "cifar10", CPU)


@pytest.mark.skipif("RGPR_DATA" not in os.environ, reason="needs the benchmarks: set RGPR_DATA")
@pytest.mark.parametrize(
    ("name", "dataset", "error"),
    [
        ("resnet20", "cifar10", 0.0827),
        ("resnet56", "cifar10", 0.0661),
        ("densenet100", "cifar10", 0.055),
        ("densenet100", "cifar100", 0.255),
    ],
)
def test_the_networks_err_as_their_authors_say(name, dataset, error):
    x, y = (part[:2000] for part in datasets.image_split(dataset, "test", "cpu"))
    with torch.no_grad():
        labels = torch.cat([*map(public.trained(name, dataset, CPU), x.split(200))]).argmax(dim=1)
    assert (labels != y).double().mean() == pytest.approx(error, abs=0.015)
