import torch
from torch import nn

from rgpr import metrics
from rgpr.paper.methods.rivals import Rivals


def test_a_covariance_that_a_layer_norm_makes_singular_does_not_ruin_a_rival():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(48, 48), nn.LayerNorm(48), nn.Linear(48, 3)).eval()
    labels = torch.arange(3300) % 3
    x = 3 * torch.randn(3, 48)[labels] + torch.randn(3300, 48)
    rivals = Rivals(network, (x[:3000], labels[:3000]))
    assert torch.get_default_dtype() == torch.float32

    usual, strange = rivals.novelty(x[3000:]), rivals.novelty(x[3000:] + 1.5 * torch.randn(300, 48))
    with torch.no_grad():
        features = network[:2](x).double()
    centres = torch.stack([features[:3000][labels[:3000] == c].mean(dim=0) for c in range(3)])
    precision = torch.linalg.pinv((features[:3000] - centres[labels[:3000]]).T.cov(), rtol=1e-9)
    gaps = features[3000:, None] - centres
    expected = ((gaps @ precision) * gaps).sum(dim=2).amin(dim=1)
    assert torch.corrcoef(torch.stack([usual["Mahalanobis"], expected]))[0, 1] > 0.9999
    assert metrics.auroc(-usual["Mahalanobis"], -strange["Mahalanobis"]) > 0.95
