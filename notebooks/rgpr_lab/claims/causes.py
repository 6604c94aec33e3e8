"""Why a claim differs in the project's own runs: what has been shown, and what has not."""

from __future__ import annotations

from rgpr_lab.claims.verdicts import PAPER, POSTER

CAUSES = {
    (PAPER, "Fig. 3"): "The added variance grows with the distance from the mean of all the data, "
    "on hidden layers too, and the empty middle of the four blobs is close to that mean. Measuring "
    "from each class's own centre mends it, as “The idea, in pictures” shows. That also rules out "
    "raw activations. With blobs at random places the direction is the paper's, but not clearly.",
    (PAPER, "Table 1, with RGPR"): "No cause was found. Only SWAG on CIFAR-100 differs: ours is at "
    "the lowest confidence that 10 samples allow, and the paper's stays above that. “Why our "
    "numbers differ” rules out raw activations and short training, with a plain network for SWAG.",
    (PAPER, "Table 1, bases alone"): "On MNIST last-layer Laplace agrees. The paper's KFL and SWAG "
    "are far less sure of the test digits too, so their Gaussians are wider than ours. For "
    "CIFAR-10, “Why our numbers differ” shows two causes that close part of the gap: our short "
    "training, and the authors' weaker prior. It rules out the normalisation of the pixels.",
    (PAPER, "Table 2, the values"): "No cause was found. The network is fully trained, but it is a "
    "public ResNet-56 and not the paper's ResNet-18. On the public ResNet-20, “Why our numbers "
    "differ” rules out the authors' prior, raw activations and the normalisation of the pixels.",
    (PAPER, "Table 3"): "It agrees on MNIST, where we have the paper's network. For last-layer "
    "Laplace on CIFAR-10 and SVHN, “Why our numbers differ” shows two causes, which close most of "
    "the gap. Our standardized activations get more variance than raw ones do, and a briefly "
    "trained network's confidence is more easily shaken. On CIFAR-100 raw ones do not help.",
    (PAPER, "Table 4, the values of SWAG"): "Chance is enough. Two far-away error bars without "
    "RGPR differ. The authors train one network for each table, and both of their values lie "
    "within the range of our 20 networks. “Regression on tables” rules out two other settings.",
    (PAPER, "Table 6, the values"): "It agrees on MNIST, where we have the paper's network. On "
    "SVHN the authors' prior closes a part of the gap. “Why our numbers differ” rules it out on "
    "CIFAR-100, and raw activations on both. Our networks have a quarter of the paper's width and "
    "are trained briefly, on SVHN with only 4,434 images.",
    (PAPER, "Table 7, the effect"): "No cause was found. In the paper RGPR makes the DenseNets of "
    "both CIFARs worse detectors. It makes ours better, even though they are fully trained. On "
    "narrow ones, “Why our numbers differ” rules out the authors' prior. Raw activations take most "
    "of the gain away there, but do not turn it into a clear loss.",
    (PAPER, "Table 7, the values"): "No cause was found, as for the effect. On both "
    "CIFARs our AUROCs are higher than the paper's, with fully trained DenseNets of 100 layers in "
    "place of its 121. For SVHN we have only a narrow one, trained on a small subset.",
    (POSTER, "Fig. 1"): "It differs only on CIFAR-100, where our narrow ResNet hardly overfits, so "
    "that the poster's dropout is too strong. With the keep probability chosen on validation "
    "images, both CNN+GPs match the plain network's error, but are too sure, and MC dropout does "
    "better.",
    (POSTER, "Table 1, the values"): "The poster's dropout is too strong for our narrow, briefly "
    "trained networks. With the keep probability chosen on validation images, both errors come "
    "within 2 points of the poster's.",
    (POSTER, "Table 2, the values"): "As in Table 1, the dropout is too strong. With the chosen "
    "keep probability, both errors come within 3 points of the poster's.",
}
