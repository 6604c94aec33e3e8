import torch
from torch import nn

from rgpr import metrics
from rgpr_lab.methods import rivals


def test_rivals_are_tuned_and_a_covariance_that_a_layer_norm_makes_singular_ruins_none():
    body, head = nn.Sequential(nn.Linear(48, 48), nn.LayerNorm(48)), nn.Linear(48, 3)
    labels = torch.arange(3600) % 3
    x = 3 * torch.randn(3, 48)[labels] + torch.randn(3600, 48)

    def see(x):
        features = body(x).detach()
        useless = torch.randn(len(x), 8)
        return rivals.Seen([useless, features], features, head.requires_grad_(False)(features))

    train, usual, test = map(see, x.split([3000, 300, 300]))
    strange, unseen = (see(rows + 1.5 * torch.randn(300, 48)) for rows in x[3000:].split(300))
    fitted = rivals.fitted(train, labels[:3000], head, usual, strange)
    assert torch.get_default_dtype() == torch.float32

    inliers, outliers = (rivals.novelty(fitted, each) for each in (test, unseen))
    features = train.features.double()
    centres = torch.stack([features[labels[:3000] == c].mean(dim=0) for c in range(3)])
    precision = torch.linalg.pinv((features - centres[labels[:3000]]).T.cov(), rtol=1e-9)
    gaps = test.features.double()[:, None] - centres
    expected = ((gaps @ precision) * gaps).sum(dim=2).amin(dim=1)
    assert torch.corrcoef(torch.stack([inliers["Mahalanobis"], expected]))[0, 1] > 0.9999
    for name in ("Mahalanobis", "Mahalanobis++", "MultiMahalanobis"):
        assert metrics.auroc(-inliers[name], -outliers[name]) > 0.95
