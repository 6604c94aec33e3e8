"""Recognising rows that have come before, by their checksums."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from rgpr.intake.data.inputs import Inputs, Rows, named

T = TypeVar("T", bound=Rows)
_KEPT = 2**17  # checksums
_COMMONEST = 1000  # So many checksums are kept even if they are not in the sample.
_HARMLESS = 0.05  # This share of training rows among held-out ones hardly moves a level.


class TrainingRows:
    """Counts the copies of each row. It stays in memory, and is never saved with a model.

    Of large data it keeps a sample: the rows whose checksum is a multiple of some power of two.
    The same rule picks the same rows from any other data, so the two can still be compared.
    """

    def __init__(self) -> None:
        self._counts = Counter[int]()
        self._every = 1

    def distinct(self) -> int:
        """About how many distinct rows there were."""
        return len(self._sampled(self._counts)) * self._every

    def count(self, keys: Tensor) -> Tensor:
        """Take in a batch's `checksums`, and return how often each has come so far, (n,)."""
        copies = []
        for key in keys.tolist():
            self._counts[key] = copy = self._counts.get(key, 0) + 1
            copies.append(copy)
        if len(self._counts) > _KEPT:
            while len(self._sampled(self._counts)) > _KEPT // 2:
                self._every *= 2
            sample = {key: self._counts[key] for key in self._sampled(self._counts)}
            self._counts = Counter(sample | dict(self._counts.most_common(_COMMONEST)))
        return torch.from_numpy(np.array(copies))

    def require_new(self, examples: Iterable[T]) -> Iterator[T]:
        """Pass on held-out examples, and refuse them at their end if they are training rows.

        Inputs with few possible values repeat by chance. A new row is then a repeat about as often
        as a training row has a twin among the other training rows (Good, 1953).
        """
        rows = repeats = 0
        for example in examples:
            keys = self._sampled(checksums(example[0]).tolist())
            rows += len(keys)
            repeats += len([key for key in keys if key in self._counts])
            yield example
        if not repeats:
            return
        counts = [self._counts[key] for key in self._sampled(self._counts)]
        chance = 1 - counts.count(1) / (sum(counts) + 1)
        error = math.sqrt(2 * chance * (1 - chance) * (1 / rows + 1 / sum(counts)))
        if repeats / rows > chance + 3 * error + _HARMLESS:
            raise not_held_out(repeats / rows)

    def _sampled(self, keys: Iterable[int]) -> list[int]:
        return [key for key in keys if key % self._every == 0]


def not_held_out(share: float) -> ValueError:
    """The error for validation data of which this share are training rows."""
    return ValueError(
        f"{share:.0%} of the validation rows are also training rows. A model is too sure of those, "
        "so every level would be wrong. Pass rows that were held out of training and of fit()."
    )


def checksums(x: Inputs) -> Tensor:
    """A weighted sum of each row's bits. Padding varies with the batch, but zeros add nothing."""
    keys = np.zeros(len(x), dtype=np.uint64)
    for seed, (_, tensor) in enumerate(sorted(named(x).items())):
        bits = tensor.detach().cpu().float().reshape(len(x), -1).numpy().view(np.uint32)
        keys += np.einsum("nd,d->n", bits, np.random.PCG64(seed).random_raw(bits.shape[1]))
    # The low bits are dropped, since those of whole numbers are all zero.
    return torch.from_numpy((keys >> np.uint64(32)).astype(np.int64))
