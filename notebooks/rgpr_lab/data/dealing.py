"""Splitting a user's own rows or images, so that those which are alike fall on one side.

Copies stay together, and so do most neighbours, such as the frames of a video. `rgpr.fit` splits
its validation rows in the same way.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

_BLOCKS = 16  # of consecutive rows. Each gives a run to every side.
_MOST_COPIES = 20  # A row with more is a common value, which new data will have too.
TRAIN, VALIDATION, TEST = range(3)


def ranks(keys: ArrayLike, labels: Sequence[int] | int, seed: int) -> NDArray[np.int64]:
    """Number the distinct rows from 0, so that any range of the numbers is a fair side of a split.

    Args:
        keys: A number for each row, which its copies share.
        labels: Each row's class, or one for all. Every side gets its share of each.
        seed: Decides where in each block the numbers start.
    """
    random = np.random.default_rng(seed)
    rows = pd.DataFrame({"key": keys, "label": labels}).reset_index()
    copies = rows.groupby("key")["index"]
    is_common = copies.transform("size") > _MOST_COPIES
    originals = rows["index"].where(is_common, copies.transform("min"))
    distinct = rows.loc[originals.unique()]
    places = []
    for _, own in distinct.groupby("label"):
        blocks = np.array_split(own.index, math.ceil(_BLOCKS * len(own) / len(distinct)))
        turns = np.concatenate([np.arange(len(b)) / len(b) + random.random() for b in blocks])
        from_centre = pd.Series(np.abs(turns % 1 - 0.5), own.index)
        places.append((from_centre.rank(method="first") - random.random()) / len(own))
    return np.asarray(pd.concat(places).rank(method="first")[originals] - 1, np.int64)


def sides(ranks: NDArray[np.int64], validation: int, test: int) -> NDArray[np.int64]:
    """TRAIN, VALIDATION or TEST for each row, given how many distinct ones the last two need."""
    return TEST - np.digitize(ranks, [test, test + validation])
