"""Facts about a network that names and values cannot tell, each measured on a few rows."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rgpr._passes.data import nested, padding
from rgpr._passes.data.nested import FIRST, Inputs
from rgpr._passes.data.padding import Rule
from rgpr._passes.network.masks import Masking
from rgpr._passes.network.running import forward
from rgpr._passes.network.tracing import Trace

_ROWS = 8
_HARMLESS = 0.05  # of the outputs' spread. Dynamic quantisation moves them by about 0.01.
_IGNORED = 0.1  # padding moves the outputs by less than this share of what real positions do


def steady_outputs(network: nn.Module, x: Inputs) -> Tensor:
    """The outputs without any dropout, in their own type on the CPU."""
    with Masking(lambda *_: None):
        return forward(network, x).cpu()


def are_close(found: Tensor, expected: Tensor) -> bool:
    """Whether two sets of outputs differ by no more than coarse rounding does."""
    eps = max(torch.finfo(each.dtype).eps for each in (found, expected))
    found, expected = found.double(), expected.double()
    if found.shape != expected.shape:
        return False
    spread = expected.where(expected.abs() < 1e30, 0).std(correction=0)  # without a masked class
    allowed = _HARMLESS * spread + max(4 * eps, 1e-4) * expected.abs()
    return not ((found - expected).abs() > allowed).any()


def require_independent_rows(network: nn.Module, x: Inputs) -> None:
    """Refuse a network that answers a row otherwise when it comes without the others."""
    x = x[:_ROWS]
    together = steady_outputs(network, x)
    apart = together.clone()
    for row in (0, len(x) - 1):
        apart[row] = steady_outputs(network, x[torch.tensor([row, row])])[0]
    # A network that is random differs from itself too, and its rows cannot be compared.
    if not are_close(apart, together) and steady_outputs(network, x).equal(together):
        raise ValueError(
            "The network's outputs for a row depend on the other rows of its batch, so no level "
            "would hold for other batches. Standardise with fixed statistics, not the batch's."
        )


def fills_gaps(network: nn.Module, x: Inputs) -> bool:
    """Whether the network fills in the NaN of these rows by itself.

    They must be the user's own. A made-up NaN could reach an index, which on CUDA ends the process.
    """
    with suppress(ValueError):
        return not steady_outputs(network, x).isnan().any()
    return False


class _Trial(NamedTuple):
    """Two versions of one input, of which the second may mark some positions as padding."""

    rule: Rule
    whole: Tensor
    padded: Tensor
    length: int
    positions: slice  # well within that padding


def padding_rules(network: nn.Module, x: Inputs, traced: Trace) -> list[Rule]:
    """The ways in which inputs like `x` mark their padding, the surest first.

    An input marks padding if it can make the network ignore positions that would matter otherwise.
    Failing that, Hugging Face's `attention_mask` does, and then an embedding's padding id.
    """
    x, shares = x[:_ROWS], dict[Rule, float]()
    for name, tensor in nested.named(x).items():
        for trial in () if name == FIRST or name in traced.indices else _trials(name, tensor):
            with suppress(ValueError):  # the network does not take such marks
                for share in _influences(network, x, trial):
                    shares[trial.rule] = min(share, shares.get(trial.rule, share))
    measured = [rule for rule in sorted(shares, key=shares.__getitem__) if shares[rule] < _IGNORED]
    by_id = [Rule(name, "unequal", value) for name, value in traced.padding_ids.items()]
    return [*measured, Rule(f"{FIRST}:attention_mask", "unequal"), *by_id]


def _trials(name: str, tensor: Tensor) -> Iterator[_Trial]:
    if tensor.ndim == 1 and not tensor.is_floating_point() and (length := int(tensor.max())) > 1:
        whole, half = torch.full_like(tensor, length), torch.full_like(tensor, length // 2)
        yield _Trial(Rule(name, "length"), whole, half, length, slice(3 * length // 4, length))
    if not padding.is_one_line(tensor) or not nested.is_flags(name, tensor):
        return
    length, meanings = tensor[0].numel(), [("unequal", 1.0, 0.0), ("equal", 0.0, 1.0)]
    meanings += [("equal", 0.0, -torch.inf)] * tensor.is_floating_point()
    first_half = (torch.arange(length) < length // 2).view(tensor.shape[1:]).to(tensor.device)
    ends = slice(max(1, length // 4)), slice(3 * length // 4, length)
    for kind, real, blank in meanings:
        whole = torch.full_like(tensor, real)
        for half, end in zip((first_half, ~first_half), ends, strict=True):
            yield _Trial(Rule(name, kind), whole, whole.masked_fill(half, blank), length, end)


def _influences(network: nn.Module, x: Inputs, trial: _Trial) -> Iterator[float]:
    """How much the positions matter as padding, over how much they do as real ones.

    Either axis after the rows may be the one with the positions.
    """

    def outputs(marks: Tensor, axis: int | None) -> Tensor:
        def version(name: str, tensor: Tensor) -> Tensor:
            if name == trial.rule.name:
                return marks
            if axis is None or name not in sequences:
                return tensor
            changed = tensor.clone()
            other = tensor.std() + 1 if tensor.is_floating_point() else 0
            changed.movedim(axis, 0)[trial.positions] = tensor.max() + other
            return changed

        return steady_outputs(network, nested.mapped(x, version)).double()

    for axis in (1, 2):
        sequences = [
            name
            for name, t in nested.named(x).items()
            if axis < t.ndim < 4 and t.shape[axis] >= trial.length and not nested.is_flags(name, t)
        ]
        if sequences:
            real, padded = (
                (outputs(marks, axis) - outputs(marks, None)).norm().item()
                for marks in (trial.whole, trial.padded)
            )
            if real > 1e-6 and padded < torch.inf:
                yield padded / real
