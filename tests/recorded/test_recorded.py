"""Every public call still gives the outputs that were recorded for it."""

import pytest

import rgpr
from tests.recorded import calls
from tests.recorded.comparing import assert_as_recorded
from tests.recorded.problems import PROBLEMS

RECORDED = calls.read()


def test_every_call_is_recorded():
    assert RECORDED.keys() == calls.CALLS.keys()


@pytest.mark.parametrize("name", sorted(calls.CALLS))
def test_a_call_gives_what_was_recorded(name):
    assert_as_recorded(calls.run(name), RECORDED[name])


@pytest.mark.parametrize("form", calls.FORMS)
def test_every_form_of_data_gives_that_too(form):
    network, train, validation, test, _ = PROBLEMS["table"]()
    data = calls.FORMS[form](*train), calls.FORMS[form](*validation)
    model = rgpr.fit(network, *data, classes=["ant", "bee", "cat"])
    assert_as_recorded(calls.observed(model, test), RECORDED["fit on table"])


def test_a_slightly_different_model_is_noticed():
    model, x = calls.CALLS["last layer on table"]()
    model.variance = [1.05 * each for each in model.variance]
    model.calibrate(PROBLEMS["table"]().validation)
    with pytest.raises(AssertionError, match="variance"):
        assert_as_recorded(calls.observed(model, x), RECORDED["last layer on table"])
