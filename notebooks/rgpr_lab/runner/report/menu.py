"""The order and the groups in which the site lists its pages."""

from __future__ import annotations

from collections.abc import Iterable

_GROUPS = {
    "Start here": "guide paper-items all-claims summary jobs",
    "The RGPR paper": "toy_classification kernel toy_regression far_away rotated_mnist "
    "ood_detection uci_regression dataset_shift differences",
    "The CNN+GP poster": "cnn_gp_calibration deep_gp_and_sorf cnn_gp_pretrained docs/cnngp",
    "Your own model": "docs/tutorial docs/recipes docs/decisions docs/inputs docs/api "
    "your_own_model decisions few_rows transformers positions speed",
    "Reference": "api-reference docs/methods docs/extension docs/results docs/data docs/command "
    "docs/sweeps docs/formats docs/contributing",
}


def groups(pages: Iterable[str]) -> dict[str, list[str]]:
    """These pages, by their groups. Those that no group names are the user's own notebooks."""
    pages = list(pages)
    found = {group: [n for n in names.split() if n in pages] for group, names in _GROUPS.items()}
    listed = {name for names in found.values() for name in names}
    found["Your notebooks"] = [name for name in pages if name not in listed]
    return {group: names for group, names in found.items() if names}
