"""The places where RGPR reads a network."""

import torch
from torch import Tensor

from rgpr.intake.data import padding
from rgpr.intake.data.inputs import Inputs, named
from rgpr.intake.network.hooks import Hook, Site
from rgpr.intake.network.running import TapError
from rgpr.intake.taps.activations import Activations, View
from rgpr.precision import Place
from rgpr.records import Record


class Tap(Record):
    """One of the inputs, or else a site in the network."""

    name: str
    site: Site | None
    view: View
    # A table's column may have a large offset, as a time stamp has, which float32 would round its
    # differences away for. So this is taken from each row first, in the table's own type.
    origin: Tensor | None = None

    def require_size(self, found: int, fitted: int) -> None:
        """Refuse activations that are not of the fitted size."""
        if found != fitted:
            raise TapError(
                f"The tap {self.name!r} has {found:,} values per row, but was fitted with "
                f"{fitted:,}. Pass inputs of the fitted shape. To take other sizes, fit on "
                "several, or use taps='whitened'."
            )


class Plan(Record):
    """The taps, how to tell padding, and which inputs are token ids."""

    taps: list[Tap]
    padding: list[padding.Rule]
    indices: list[str]
    head: str | None  # This linear layer makes the outputs from what the last tap reads.

    def last(self) -> str:
        """The features, or else the tap that is nearest to the outputs, or else the first input."""
        hidden = [tap.name for tap in self.taps if tap.site is not None]
        return "features" if "features" in hidden else (hidden or [self.taps[0].name])[-1]

    def hooks(self) -> list[Hook]:
        return [(tap.site.module, tap.site.side) for tap in self.taps if tap.site is not None]

    def real_positions(self, x: Inputs) -> Tensor | None:
        """See `padding.real_positions`. It is None if no tap has padding."""
        if any(tap.view.padded for tap in self.taps):
            return padding.real_positions(self.padding, x)
        return None

    def at_inputs(self, x: Inputs, place: Place) -> list[tuple[Tap, Activations]]:
        """The taps for which no network must run."""
        tensors, real, found = named(x), self.real_positions(x), []
        for tap in self.taps:
            if tap.site is not None:
                continue
            if tap.name not in tensors:
                raise ValueError(f"RGPR was fitted with the {tap.name}, which these inputs lack.")
            values = tensors[tap.name].nan_to_num(0, torch.inf, -torch.inf)  # A gap counts as 0.
            if tap.origin is not None:
                tap.require_size(values.shape[1], len(tap.origin))
                values = values - tap.origin.to(values.device)
            found.append((tap, Activations.of(values, tap.view, real, place, values.shape[0])))
        return found
