"""Stock models work as they come."""

import pytest
import timm
import torch
import torchvision
from torch import nn

import rgpr
from rgpr_lab.networks import architectures
from tests import cases

RESNET = ["maxpool", "layer1", "layer2", "layer3", "layer4"]


def features(*names):
    return [*(f"features.{name}" for name in names), "features:output"]


DENSENET = features("pool0", "transition1", "transition2", "transition3")
STOCK = {  # the taps between "input" and "features"
    ("torchvision", "resnet18"): RESNET,
    ("torchvision", "resnet50"): RESNET,
    ("torchvision", "densenet121"): DENSENET,
    ("torchvision", "vgg11"): features(2, 5, 10, 15),
    # A MobileNet's resolution ends inside a block, before its strided convolution.
    ("torchvision", "mobilenet_v2"): features(*(f"{i}.conv.0" for i in (2, 4, 7, 14))),
    ("torchvision", "mobilenet_v3_small"): features(0, *(f"{i}.block.0" for i in (2, 4, 9))),
    ("timm", "resnet18"): RESNET,
    ("timm", "densenet121"): DENSENET,
    ("timm", "vgg11"): features(2, 5, 10, 15),
    ("timm", "mobilenetv3_small_100"): ["bn1", *(f"blocks.{i}.0.bn1" for i in (1, 2, 4, 5))],
}


def stock(library, name):
    if library == "timm":
        return timm.create_model(name, num_classes=3)
    return torchvision.models.get_model(name, num_classes=3)


def images(rows=6, size=64):
    return torch.rand(rows, 3, size, size), torch.arange(rows) % 3


@pytest.mark.parametrize(("library", "name"), STOCK)
def test_stock_models_are_tapped_at_the_end_of_each_stage(library, name):
    net, train = stock(library, name), images()
    base = rgpr.LastLayerLaplace(net, structure="diag" if "vgg" in name else "kron").fit(train)
    model = rgpr.RGPR(base).fit(train)
    assert model.layers == ["input", *STOCK[library, name], "features"]
    torch.testing.assert_close(model.predict(train[0]).mean.float(), net.eval()(train[0]))
    assert model.predict(1e12 * train[0]).confidence.max() < 1 / 3 + 1e-3


@pytest.mark.parametrize("name", cases.WITH_NETWORK)
@pytest.mark.slow
def test_every_base_takes_a_mobilenet(name):
    # It has grouped convolutions, in-place activations, residual blocks, gates and dropout.
    net = timm.create_model("mobilenetv3_small_050", num_classes=3, drop_rate=0.2)
    train = images(size=32)
    model = cases.extended(name, net, train=train, taps="whitened")
    assert model.predict(train[0]).probs.isfinite().all()
    assert model.predict(1e12 * train[0][:2]).confidence.max() < 1 / 3 + 1e-3


@pytest.mark.slow
def test_all_layer_laplace_takes_a_densenet_whose_factors_are_mostly_zero():
    # At 1×1 resolution eight ninths of each patch is padding, on which LAPACK alone can fail.
    train = images(size=32)
    model = cases.extended("linearized", stock("torchvision", "densenet121"), train=train)
    assert model.predict(1e12 * train[0][:2]).variance.isfinite().all()


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3)
        self.fc1, self.fc2 = nn.Linear(16, 8), nn.Linear(8, 3, bias=False)

    def pool(self, x):
        return nn.functional.max_pool2d(x.relu_(), 2)

    def forward(self, x):
        x = self.pool(self.conv2(self.pool(self.conv1(x))))
        return self.fc2(self.fc1(x.view(x.size(0), -1)).relu())


class Reusing(Functional):
    def __init__(self):
        super().__init__()
        self.shared = nn.Sequential(nn.ReLU(inplace=True), nn.MaxPool2d(2))

    def pool(self, x):
        return self.shared(x)


@pytest.mark.parametrize(
    ("kind", "taps"),
    [(Functional, ["conv2:input", "fc1:input"]), (Reusing, ["shared@1", "shared@2"])],
)
def test_functional_and_reused_layers_are_tapped_after_the_pool(kind, taps):
    net, (x, _) = kind(), images(size=14)
    model = rgpr.RGPR(rgpr.PointEstimate(net), variance=[0, 1, 2, 0], taps="raw").fit(x)
    assert model.layers == ["input", *taps, "features"]
    first = net.pool(net.conv1(x))
    diagonals = [
        rgpr.kernels.dscs_diagonal(h.flatten(1)) for h in (first, net.pool(net.conv2(first)))
    ]
    actual = model.predict(x).residual_variance.float()
    torch.testing.assert_close(actual, diagonals[0] + 2 * diagonals[1])


def test_a_reused_module_named_plainly_is_tapped_at_every_run():
    model = rgpr.RGPR(rgpr.PointEstimate(Reusing()), layers=["shared.0"]).fit(images(size=14))
    assert model.layers == ["shared.0@1", "shared.0@2"]


def test_whitened_taps_take_images_of_another_size_and_standardized_ones_say_so():
    net = nn.Sequential(nn.Conv1d(2, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten())
    base, x = rgpr.PointEstimate(net.append(nn.Linear(4, 3))), torch.randn(40, 2, 16)
    assert rgpr.RGPR(base, taps="whitened").fit(x).predict(x[..., :12]).probs.shape == (40, 3)
    with pytest.raises(
        ValueError, match="The tap '1' has 40 values per row, but was fitted with 56"
    ):
        rgpr.RGPR(base, layers=["1"]).fit(x).predict(x[..., :12])


def test_token_inputs_stay_integers():
    net = nn.Sequential(nn.Embedding(9, 4), nn.Flatten(), nn.ReLU(), nn.Linear(20, 3))
    x = torch.randint(9, (30, 5))
    y = net(x).argmax(dim=1)
    model = rgpr.RGPR(rgpr.LastLayerLaplace(net).fit((x, y))).fit(x).tune((x, y))
    torch.testing.assert_close(model.predict(x).mean.float(), net(x))


def test_joined_channels_are_not_mistaken_for_an_axis_of_the_same_size():
    # The second block starts with 16 channels on 16 × 16 pixels.
    net = architectures.densenet121(3, width=4)
    model = rgpr.RGPR(rgpr.PointEstimate(net), variance=1.0).fit(images(size=32))
    assert model.layers == ["input", "block1", "block2", "block3", "block4", "features"]
