"""Slow, literal float64 versions of what the library computes quickly."""

import torch


def jacobian(network, names, x):
    """Of the outputs in the named parameters, (n, outputs, weights)."""
    weights = {name: network.get_parameter(name).detach() for name in names}
    blocks = torch.func.jacrev(lambda w: torch.func.functional_call(network, w, x.clone()))(weights)
    return torch.cat([blocks[name].flatten(2) for name in names], dim=2).detach()


def hessian(outputs, noise_std=None):
    """Of the NLL in the outputs, by automatic differentiation, (n, outputs, outputs)."""

    def nll(f):
        if noise_std is not None:
            return (f / noise_std).square().sum() / 2
        return torch.nn.functional.softplus(f).sum() if len(f) == 1 else f.logsumexp(0)

    return torch.func.vmap(torch.func.hessian(nll))(outputs.detach())


def ggn(network, names, x, noise_std=None):
    j = jacobian(network, names, x)
    return torch.einsum("ncp,ncd,ndq->pq", j, hessian(network(x.clone()), noise_std), j)


def covariance(network, names, curvature, prior, x):
    j = jacobian(network, names, x)
    return j @ torch.linalg.inv(curvature + prior * torch.eye(len(curvature))) @ j.mT


def probit(mean, covariance, residual=0.0):
    """Eq. 2 after projecting out the common shift."""
    size = mean.shape[1]
    if size == 1:
        p = torch.sigmoid(mean / (1 + torch.pi / 8 * (covariance[:, 0] + residual)).sqrt())
        return torch.cat([1 - p, p], dim=1)
    projection = torch.eye(size, dtype=torch.float64) - 1 / size
    variance = (projection @ covariance @ projection).diagonal(dim1=1, dim2=2) + residual
    return (mean @ projection / (1 + torch.pi / 8 * variance).sqrt()).softmax(dim=1)
