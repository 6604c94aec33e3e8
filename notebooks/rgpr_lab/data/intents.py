"""CLINC150 (Larson et al., 2019): queries to an assistant, and queries outside its scope."""

from __future__ import annotations

import json

from rgpr_lab.data import sources

_ADDRESS = "clinc/oos-eval/828f8093932c8fe6ca7936c3d2e52903b1c523de/data/data_full.json"


def read() -> dict[str, tuple[list[str], list[int]]]:
    """Texts and labels of "train", "val", "test", "oos_val" and "oos_test"; −1 is out of scope."""
    parts = json.loads(sources.download("clinc150-data_full.json", _ADDRESS))
    labels = {name: i for i, name in enumerate(sorted({intent for _, intent in parts["train"]}))}
    return {
        name: ([text for text, _ in pairs], [labels.get(intent, -1) for _, intent in pairs])
        for name, pairs in parts.items()
    }
