import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.integrate import quad
from torch.overrides import TorchFunctionMode

from rgpr import kernels

numbers = st.floats(-50, 50).map(lambda value: round(value, 3))
points = arrays(float, (7, 3), elements=numbers).map(torch.tensor)


def overlap(a, b, start=0.0):
    """∫ ReLU(a − c)·ReLU(b − c) dc from `start`."""
    return quad(lambda c: (a - c) * (b - c), start, max(start, min(a, b)))[0]


@given(numbers, numbers, numbers)
def test_cubic_spline_is_the_integral_over_kinks(a, b, start):
    x1, x2 = torch.tensor([[a], [b]], dtype=torch.float64)
    value = kernels.cubic_spline(x1, x2, 2.0, start=start).item()
    assert value == pytest.approx(2 * overlap(a, b, start), abs=1e-9)


@given(points)
def test_dscs_is_the_mean_over_coordinates_of_both_sides(x):
    pairs = zip(x[0].tolist(), x[1].tolist(), strict=True)
    expected = sum(overlap(a, b) + overlap(-a, -b) for a, b in pairs) / 3
    assert kernels.dscs(x, x)[0, 1].item() == pytest.approx(expected, abs=1e-9)


@given(points, st.floats(-1e3, 1e3).filter(lambda alpha: abs(alpha) > 1e-3))
def test_dscs_is_a_covariance_that_scales_with_the_cube(x, alpha):
    gram = kernels.dscs(x, x, 0.5)
    torch.testing.assert_close(gram, gram.T)
    assert torch.linalg.eigvalsh(gram).min() >= -1e-12 * gram.max()
    torch.testing.assert_close(gram.diagonal(), kernels.dscs_diagonal(x, 0.5))
    torch.testing.assert_close(kernels.dscs(alpha * x, alpha * x, 0.5), abs(alpha) ** 3 * gram)


def test_finite_features_converge_at_the_rate_of_a_riemann_sum():
    x = 6 * torch.rand(9, 2, dtype=torch.float64) - 3
    features = [kernels.relu_features(x, k, 3.0, limit=4) for k in (100, 1000, 10000)]
    errors = [(phi @ phi.T - kernels.dscs(x, x, 3.0)).abs().max().item() for phi in features]
    assert errors[0] / errors[1] == pytest.approx(10, rel=0.1)
    assert errors[1] / errors[2] == pytest.approx(10, rel=0.1)


def test_gram_matrix_makes_no_tensor_larger_than_itself():
    sizes = []

    class Sizes(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    x = torch.randn(600, 40)
    with Sizes():
        gram = kernels.dscs(x, x)
    assert max(sizes) == 600 * 600
    torch.testing.assert_close(gram[:3, :3], kernels.dscs(x[:3], x[:3]))


def test_dscs_has_the_right_gradient():
    x1, x2 = (torch.randn(n, 2, dtype=torch.float64, requires_grad=True) for n in (3, 4))
    assert torch.autograd.gradcheck(kernels.dscs, (x1, x2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: kernels.dscs(x, x[:, :1]), "must agree"),
        (lambda x: kernels.dscs(x[0], x[0]), r"shape \(n, d\)"),
        (lambda x: kernels.dscs_diagonal(x, -1.0), "non-negative"),
        (lambda x: kernels.cubic_spline(x, x), "takes scalars"),
        (lambda x: kernels.relu_features(x, 0), "num_features"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(3, 2))
