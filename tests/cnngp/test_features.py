import math
from functools import partial

import pytest
import scipy.linalg
import torch
from torch.nn import functional

from rgpr import kernels
from rgpr.cnngp import SORF, RandomFeatures

KINDS = {
    "fixed Ω": RandomFeatures,
    "variational Ω": partial(RandomFeatures, omega="variational"),
    "fixed D": SORF,
    "learned D": partial(SORF, diagonals="learned"),
    "dropout D": partial(SORF, diagonals="dropout", keep=0.5),
}


def error(features, x, **kernel):
    gram, phi = kernels.arc_cosine(x, x, **kernel), features.eval()(x).detach()
    return (phi @ phi.T - gram).norm() / gram.norm()


def test_the_arc_cosine_kernel_has_its_known_values():
    x = torch.tensor([[2.0, 0.0], [0.0, 3.0], [-1.0, 0.0], [0.0, 0.0]])
    expected = 5 * torch.tensor([[4, 6 / math.pi, 0, 0]])  # parallel, orthogonal, opposite, zero
    torch.testing.assert_close(kernels.arc_cosine(x[:1], x, 5.0), expected)
    scaled = kernels.arc_cosine(x, x, lengthscale=[2.0, 3.0])
    torch.testing.assert_close(scaled.diagonal(), torch.tensor([1.0, 1.0, 0.25, 0.0]))


def test_the_arc_cosine_kernel_has_right_gradients_on_its_diagonal_too():
    x = torch.randn(4, 3, dtype=torch.float64, requires_grad=True)
    lengthscale = torch.tensor([0.5, 1, 2], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda x, lengthscale: kernels.arc_cosine(x, x, 2.0, lengthscale), (x, lengthscale)
    )


@pytest.mark.parametrize("width", [1, 3, 64, 100, 300])
@pytest.mark.parametrize("kind", KINDS)
def test_features_converge_to_the_kernel(kind, width):
    x, kernel = torch.randn(20, width), {"variance": 2.5, "lengthscale": 0.5 + torch.rand(width)}
    assert error(KINDS[kind](width, 60_001, **kernel), x, **kernel) < 0.025


@pytest.mark.parametrize(("width", "count"), [(5, 64), (64, 64), (100, 300), (256, 1024)])
def test_sorf_errs_no_more_than_independent_features(width, count):
    x = torch.randn(30, width)
    dense, structured = (
        sum(error(kind(width, count), x) ** 2 for _ in range(60)) for kind in (RandomFeatures, SORF)
    )
    assert structured <= dense


@pytest.mark.parametrize(("width", "count"), [(3, 10), (64, 64), (100, 300), (600, 1100)])
@pytest.mark.parametrize("diagonals", ["fixed", "learned", "dropout"])
def test_the_fast_transform_is_the_explicit_matrix_with_its_gradients(diagonals, width, count):
    sorf = SORF(width, count, lengthscale=0.5 + torch.rand(width), diagonals=diagonals)
    sorf, size = sorf.double().eval(), sorf.signs.shape[-1]
    x = torch.randn(4, width, dtype=torch.float64, requires_grad=True)
    h = torch.tensor(scipy.linalg.hadamard(size), dtype=torch.float64) / math.sqrt(size)
    blocks = (sorf.signs + getattr(sorf, "offsets", 0)).transpose(0, 1)
    omega = math.sqrt(size) * torch.cat([(h * d1) @ (h * d2) @ (h * d3) for d1, d2, d3 in blocks])
    padded = functional.pad(x / sorf.lengthscale, (0, size - width))
    explicit = (2 * sorf.variance / count).sqrt() * (padded @ omega[:count].T).relu()

    torch.testing.assert_close(sorf(x), explicit)
    with torch.no_grad():  # this route reuses its buffers
        torch.testing.assert_close(sorf(x), explicit)
    leaves, weights = [x, *sorf.parameters()], torch.randn_like(explicit)
    torch.testing.assert_close(
        torch.autograd.grad(sorf(x), leaves, weights),
        torch.autograd.grad(explicit, leaves, weights),
    )


def test_sorf_stores_a_few_numbers_per_feature():
    sorf = SORF(4096, 8192)
    assert sum(tensor.numel() for tensor in [*sorf.parameters(), *sorf.buffers()]) < 4 * 8192


@pytest.mark.parametrize("kind", KINDS)
def test_what_is_learned_and_what_is_random_follow_the_kind(kind):
    features, x = KINDS[kind](10, 20), torch.randn(3, 2, 10)
    before = x.clone()
    features(x).sum().backward()
    assert all(weight.grad.abs().sum() > 0 for weight in features.parameters())
    assert len(list(features.parameters())) == (2 if "fixed" in kind else 3)
    assert torch.equal(features(x), features(x)) == (kind not in ("variational Ω", "dropout D"))
    assert features.eval()(x).shape == (3, 2, 20)
    assert features(x[:0]).shape == (0, 2, 20)
    assert torch.equal(x, before)


@pytest.mark.parametrize("kind", [RandomFeatures, SORF])
@pytest.mark.parametrize(
    "wrong",
    [
        {"in_features": 0},
        {"num_features": 2.5},
        {"keep": 0},
        {"keep": 1.5},
        {"variance": -1},
        {"lengthscale": [1, 2]},
        {"lengthscale": 0},
    ],
)
def test_bad_arguments_are_refused_when_built(kind, wrong):
    with pytest.raises(ValueError, match=f"{next(iter(wrong))} must be"):
        kind(**{"in_features": 3, "num_features": 4} | wrong)


def test_a_wrong_input_width_is_named():
    with pytest.raises(ValueError, match=r"in_features=3, but got shape \(2, 4\)"):
        SORF(3, 8)(torch.zeros(2, 4))
