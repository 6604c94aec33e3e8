"""Temperature scaling (Guo et al., 2017)."""

from dataclasses import replace

from rgpr.bases.method import BuiltIn, outputs_on
from rgpr.bases.notes import TrainingNotes
from rgpr.checks import positive
from rgpr.formula import Tempered
from rgpr.intake.data.batches import Data
from rgpr.predictor import Predictor


class WithTemperature(BuiltIn):
    """A method whose logits are divided by a temperature, which can be assigned."""

    single_pass = True

    @property
    def temperature(self) -> float:
        """The number that divides the logits."""
        return float(self._posterior.temperature)

    @temperature.setter
    def temperature(self, value: float) -> None:
        self._change(posterior=replace(self._posterior, temperature=positive("temperature", value)))


class TemperatureScaling(WithTemperature):
    """A classifier whose logits are divided by the one number that minimises the NLL.

    Give `fit` (or `tune`, which does the same) data that the network was not trained on.

    Args:
        network: A trained classifier that returns logits.
        likelihood: "classification" or "multilabel".

    Attributes:
        temperature: That number. A weak prior keeps it near 1 if the rows are few or faultless.

    Examples:
        >>> base = rgpr.TemperatureScaling(network).fit(validation)
        >>> rgpr.metrics.accuracy(base.predict(x).probs, y) > 0.9
        True
    """

    _LIKELIHOODS = ("classification", "multilabel")

    def learn(self, data: Data) -> None:
        """Minimise the NLL on logits that are computed once."""
        held_out = outputs_on(self.predictor, self.examples(data))
        held_out.check_labels()
        temperature, _ = held_out[held_out.ordinary()].best_temperature()
        self._change(posterior=Tempered(temperature))

    def _tuned(self, validation: Data) -> Predictor:
        return self.fit(validation).predictor

    def _conclude(self, notes: TrainingNotes) -> None:
        """Its rows were held out, so they may serve again."""

    def _reads_once(self) -> bool:
        return type(self).learn is TemperatureScaling.learn
