"""Why a claim differs in the project's own runs: what has been shown, and what has not."""

from __future__ import annotations

from rgpr_lab.claims.verdicts import PAPER, POSTER

CAUSES = {
    (PAPER, "Fig. 3"): "The added variance grows with the distance from the mean of all the data, "
    "on hidden layers too, and the empty middle of the four blobs is close to that mean. Measuring "
    "from each class's own centre mends it, as “The idea, in pictures” shows. We have not "
    "found why the paper's picture looks different.",
    (PAPER, "Table 1, with RGPR"): "No cause was found. Only SWAG on CIFAR-100 differs: ours is at "
    "the lowest confidence that 10 samples allow, and the paper's stays above that.",
    (PAPER, "Table 1, bases alone"): "For last-layer Laplace on CIFAR-10, “Why our numbers differ” "
    "shows two causes: our short training, and the authors' weaker prior. They close part of the "
    "gap. On MNIST the training is not the cause, since the LeNet and SWAG have had the paper's "
    "100 and 50 epochs, and we have not found what is. No other cause has been shown.",
    (PAPER, "Table 2, the values"): "No cause has been shown. The network is fully trained, but it "
    "is a public ResNet-56 and not the paper's ResNet-18. On uniform noise, the authors' prior and "
    "damping are not the cause, as “Why our numbers differ” shows.",
    (PAPER, "Table 3"): "For last-layer Laplace “Why our numbers differ” shows two causes, which "
    "close most of the gap. Our standardized activations get more variance than raw ones do, and "
    "on CIFAR-10 a briefly trained network's confidence is more easily shaken.",
    (PAPER, "Table 4, the values of SWAG"): "No cause was found. The worst are two far-away error "
    "bars without RGPR, at 1.6 and 0.6 times the paper's. We use the library's SWAG with the "
    "authors' optimiser, and not their own implementation.",
    (PAPER, "Table 6, the values"): "On MNIST only LLL alone differs: our LeNet is surer of bright "
    "uniform noise than of digits. “Why our numbers differ” shows that the authors' prior, damping "
    "and 100 epochs do not mend that, and we have not found what does. For SVHN and CIFAR-100 no "
    "cause has been shown.",
    (PAPER, "Table 7, the effect"): "No cause was found. In the paper RGPR makes the DenseNets of "
    "both CIFARs worse detectors. It makes ours better, even though they are fully trained.",
    (PAPER, "Table 7, the values"): "No cause has been shown. On both CIFARs our AUROCs are higher "
    "than the paper's, with fully trained DenseNets of 100 layers in place of its 121. For SVHN we "
    "have only a narrow one, trained on a small subset.",
    (POSTER, "Fig. 1"): "It differs only with our narrow ResNet, for which the poster's dropout is "
    "too strong. With the keep probability chosen on validation images, both CNN+GPs have a lower "
    "NLL than their rivals on all of CIFAR-10. On 10,000 images of CIFAR-100 they then match the "
    "plain network's error, but are too sure, and MC dropout does better.",
    (POSTER, "Fig. 2"): "With the poster's dropout, our narrow ResNet is too unsure. The keep "
    "probability chosen on validation images takes the ECE of CNN+GP (RF) from 9.3 to 1.3 %.",
    (POSTER, "Table 1, the values"): "The poster's dropout is too strong for our narrow, briefly "
    "trained networks. With the keep probability chosen on validation images, both errors come "
    "within 2 points of the poster's.",
    (POSTER, "Table 2, the values"): "As in Table 1, the dropout is too strong. With the chosen "
    "keep probability, both errors come within 3 points of the poster's.",
}
