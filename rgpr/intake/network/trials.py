"""Facts about a network that names and values cannot tell, each measured on the user's own rows.

Made-up values are never tried. One could reach an index, and on CUDA a bad index ends the process.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rgpr.intake.data.inputs import FIRST, Inputs, could_be_mask, named, replaced
from rgpr.intake.data.padding import Rule, is_one_line
from rgpr.intake.network.masks import Masking
from rgpr.intake.network.running import forward
from rgpr.intake.network.trace import Trace

_ROWS = 8
_HARMLESS = 0.05  # This share of the outputs' spread. Dynamic quantisation moves them by 0.01.
_IGNORED = 0.1  # Padding moves the outputs by less than this share of what real positions do.


def steady_outputs(network: nn.Module, x: Inputs) -> Tensor:
    """The outputs without any dropout, in their own type on the CPU."""
    with Masking():
        return forward(network, x).cpu()


def are_close(found: Tensor, expected: Tensor) -> bool:
    """Whether two sets of outputs differ by no more than coarse rounding does."""
    if found.shape != expected.shape:
        return False
    eps = max(torch.finfo(found.dtype).eps, torch.finfo(expected.dtype).eps)
    found, expected = found.double(), expected.double()
    unmasked = expected.where(expected.abs() < 1e30, 0)
    allowed = _HARMLESS * unmasked.std(correction=0) + max(4 * eps, 1e-4) * expected.abs()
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
    """Whether the network fills in the NaN of these rows by itself."""
    with suppress(ValueError):
        return not steady_outputs(network, x).isnan().any()
    return False


class _Marks(NamedTuple):
    """Two versions of one input, of which the second may mark some positions as padding."""

    rule: Rule
    whole: Tensor
    padded: Tensor
    length: int
    positions: slice  # They lie well within that padding.


def padding_rules(network: nn.Module, x: Inputs, traced: Trace) -> list[Rule]:
    """The ways in which inputs like `x` mark their padding, the surest first.

    An input marks padding if it can make the network ignore positions that would matter otherwise.
    Failing that, Hugging Face's `attention_mask` does, and then an embedding's padding id.
    """
    x = x[:_ROWS]
    shares: dict[Rule, float] = {}
    for name, tensor in named(x).items():
        if name == FIRST or name in traced.indices:
            continue
        for marks in _possible_marks(name, tensor):
            with suppress(ValueError):  # The network does not take such marks.
                for share in _influences(network, x, marks):
                    shares[marks.rule] = min(share, shares.get(marks.rule, share))
    measured = [rule for rule in sorted(shares, key=shares.__getitem__) if shares[rule] < _IGNORED]
    by_id = [Rule(name, "unequal", value) for name, value in traced.padding_ids.items()]
    return [*measured, Rule(f"{FIRST}:attention_mask", "unequal"), *by_id]


def _possible_marks(name: str, tensor: Tensor) -> Iterator[_Marks]:
    if tensor.ndim == 1 and not tensor.is_floating_point() and tensor.max() > 1:
        length = int(tensor.max())
        whole, half = torch.full_like(tensor, length), torch.full_like(tensor, length // 2)
        yield _Marks(Rule(name, "length"), whole, half, length, slice(3 * length // 4, length))
    if not is_one_line(tensor) or not could_be_mask(name, tensor):
        return
    meanings = [("unequal", 1.0, 0.0), ("equal", 0.0, 1.0)]
    if tensor.is_floating_point():
        meanings.append(("equal", 0.0, -torch.inf))
    length = tensor[0].numel()
    first_half = (torch.arange(length) < length // 2).view(tensor.shape[1:]).to(tensor.device)
    ends = [(first_half, slice(max(1, length // 4))), (~first_half, slice(3 * length // 4, length))]
    for kind, real, blank in meanings:
        whole = torch.full_like(tensor, real)
        for half, end in ends:
            yield _Marks(Rule(name, kind), whole, whole.masked_fill(half, blank), length, end)


def _influences(network: nn.Module, x: Inputs, marks: _Marks) -> Iterator[float]:
    """How much the positions matter as padding, over how much they do as real ones."""

    def outputs(changes: dict[str, Tensor]) -> Tensor:
        return steady_outputs(network, replaced(x, changes.get)).double()

    for axis in (1, 2):  # Either may be the one with the positions.
        sequences = {
            name: _with_other_values(tensor, axis, marks.positions)
            for name, tensor in named(x).items()
            if axis < tensor.ndim < 4
            and tensor.shape[axis] >= marks.length
            and not could_be_mask(name, tensor)
        }
        if not sequences:
            continue
        real, padded = (
            (outputs(sequences | marked) - outputs(marked)).norm().item()
            for marked in ({marks.rule.name: marks.whole}, {marks.rule.name: marks.padded})
        )
        if real > 1e-6 and padded < torch.inf:
            yield padded / real


def _with_other_values(tensor: Tensor, axis: int, positions: slice) -> Tensor:
    """The positions get another row's values, or those of the far end if all rows are the same."""
    others = tensor.roll(1, dims=0)
    if others.equal(tensor):
        others = tensor.flip(axis)
    changed = tensor.clone()
    changed.movedim(axis, 0)[positions] = others.movedim(axis, 0)[positions]
    return changed
