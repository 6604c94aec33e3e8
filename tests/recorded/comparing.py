"""Whether outputs are the recorded ones, but for rounding."""

import torch

# Rounding can move a row across a threshold, so a few of these may differ.
DECISIONS = {"labels": 0, "sets": 0, "accept": 0, "p_value": 0.025}


def assert_as_recorded(found, recorded):
    assert found.keys() == recorded.keys()
    for name, (shape, values) in recorded.items():
        assert [*found[name].shape] == shape, name
        expected = torch.tensor(values, dtype=torch.float64)
        actual = found[name].flatten()[: len(expected)]
        if name in DECISIONS:
            assert ((actual - expected).abs() > DECISIONS[name]).sum() <= 1, name
        else:
            floor = 1e-2 * min(expected.abs().median().item(), 1) + 1e-9
            allowed = {"rtol": 0.2 if name == "drift" else 1e-2, "atol": floor}
            torch.testing.assert_close(actual, expected, **allowed, msg=f"{name}: {{}}".format)
