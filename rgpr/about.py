"""What all rows of a prediction share, and how a `repr` puts that into words."""

import textwrap
from typing import NamedTuple

from rgpr.decisions.calibration import Calibration
from rgpr.formula import Names
from rgpr.information import Information
from rgpr.likelihoods import Likelihood

_NAMED_CLASSES = 5
_WIDTH = 88  # characters


class About(NamedTuple):
    """All that a prediction needs beside its columns."""

    likelihood: Likelihood
    classes: list[str] | None
    calibration: Calibration | str  # A text says why there is none.
    information: Information | None
    names: Names

    def described(self, outputs: int) -> str:
        """Indented lines on the task, the calibration, and what a prediction can be asked for."""
        if isinstance(self.calibration, str):
            calibration = f"none; {self.calibration}"
        else:
            calibration = f"on {self.calibration.count:,} held-out rows"
        lines = {
            "Task": self._task(outputs),
            "Calibration": calibration,
            "A prediction has": ", ".join(self._offers()),
        }
        wrapper = textwrap.TextWrapper(_WIDTH, initial_indent="  ", subsequent_indent="    ")
        return "\n".join(wrapper.fill(f"{name}: {text}") for name, text in lines.items())

    def _task(self, outputs: int) -> str:
        """`outputs` is 0 until the network has run."""
        task = self.likelihood.NAME or "an encoder"
        if self.classes and len(self.classes) <= _NAMED_CLASSES:
            return f"{task}, of {', '.join(self.classes)}"
        if not outputs:
            return task
        if classes := self.likelihood.class_count(outputs):
            return f"{task}, with {classes:,} classes"
        return f"{task}, with 1 output" if outputs == 1 else f"{task}, with {outputs:,} outputs"

    def _offers(self) -> list[str]:
        found = [*self.likelihood.ANSWERS, "novelty"]
        if self.names.reasons:
            found.append("reason")
        if not isinstance(self.calibration, str):
            decisions = {
                self.likelihood.COVERING: self.calibration.coverage,
                "accept(max_error)": self.calibration.acceptance,
                "p_value, drift, drift_by": self.calibration.p_values,
            }
            found += [name for name, fitted in decisions.items() if fitted is not None]
        return [*found, "to_frame()"]
