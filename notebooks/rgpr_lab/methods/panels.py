"""The poster's experiments: what each trains on, for how long, and how it is tested."""

from __future__ import annotations

from dataclasses import dataclass, replace

from rgpr_lab.data.datasets import Splits
from rgpr_lab.methods import poster

POSTER_KEEP = 0.5
_KEEPS = (POSTER_KEEP, 0.8, 0.95)  # they drop a half, a fifth and a twentieth


@dataclass(frozen=True)
class Panel:
    """One data set with one backbone."""

    epochs: dict[int, int]  # by the number of training images, rising; the same for all methods
    keeps: tuple[float, ...] = _KEEPS  # keep probabilities, tried at the largest size
    test_rows: int | None = None  # None is the whole test set

    @property
    def largest(self) -> int:
        """The most training images."""
        return max(self.epochs)

    def at_largest(self) -> Panel:
        """The same without the smaller training sizes."""
        return replace(self, epochs={self.largest: self.epochs[self.largest]})


def panel(profile: str, data: Splits, backbone: str) -> Panel:
    """What a profile does with `data` in Fig. 1."""
    sizes, epochs = poster.training_sizes(profile, data), poster.recipe(profile, backbone, 0).epochs
    alike = dict.fromkeys(sizes, epochs)
    if profile == "quick":
        return Panel(alike, (POSTER_KEEP, 0.8), test_rows=1000)
    if profile == "paper":
        return Panel(alike)
    if (data.name, backbone) == ("mnist", "shallow"):
        return Panel({sizes[0]: epochs, len(data.train[0]): 16})
    if (data.name, backbone) == ("cifar10", "deep"):
        # So few images for so many epochs let the plain CNN overfit, as the poster's does.
        # A network that overfits needs much dropout, so the weakest is not tried.
        return Panel({1250: 60, 5000: 60}, _KEEPS[:2])
    if backbone == "deep":
        return Panel(alike, (POSTER_KEEP, _KEEPS[-1]))
    return Panel(alike, (POSTER_KEEP,))


def at_one_size(profile: str, data: Splits, backbone: str) -> Panel:
    """What a profile does with `data` in Fig. 3 and in the tables."""
    if profile == "cpu":
        return Panel({len(data.train[0]): 8})
    return panel(profile, data, backbone).at_largest()
