# Both papers at their own size. This is work for GPUs: see docs/sweeps.md.
#   rgpr sweep notebooks/papers.yaml --scheduler ADDRESS --out papers
#   rgpr report --from papers --out papers-report
# For spreads over seeds, add --grid seed=0,1,2.

- notebook: kernel
  grid: {profile: paper}
- notebook: toy_classification
  grid: {profile: paper}
- notebook: toy_regression
  grid: {profile: paper}
- notebook: far_away
  grid:
    profile: paper
    dataset: [mnist, cifar10, svhn, cifar100]
    methods: BNO,LLL,KFL,SWAG,SVDKL
- notebook: rotated_mnist
  grid: {profile: paper}
- notebook: ood_detection
  grid: {profile: paper, dataset: mnist}
- notebook: ood_detection
  grid:
    profile: paper
    dataset: [cifar10, svhn, cifar100]
    architecture: [resnet18, densenet121]
- notebook: dataset_shift
  grid:
    profile: paper
    dataset: [mnist, cifar10, cifar100]
- notebook: differences
  grid:
    profile: paper
    dataset: [mnist, cifar10, svhn, cifar100]
- notebook: uci_regression
  grid:
    profile: paper
    dataset: [boston, concrete, energy, wine]

- notebook: cnn_gp_calibration
  grid:
    profile: paper
    dataset: [mnist, cifar10]
    architecture: shallow
- notebook: cnn_gp_calibration
  grid:
    profile: paper
    dataset: [cifar10, cifar100]
    architecture: deep
- notebook: deep_gp_and_sorf
  grid:
    profile: paper
    dataset: [cifar10, cifar100]

# This project's own aims.
- notebook: ood_detection
  grid:
    profile: paper
    dataset: cifar10
    architecture: [resnet20, resnet56]
- notebook: ood_detection
  grid:
    profile: paper
    dataset: [cifar10, cifar100]
    architecture: densenet100
- notebook: decisions
  grid: {profile: paper}
- notebook: transformers
  grid:
    profile: paper
    task: [text, images]
- notebook: few_rows
  grid:
    profile: paper
    task: [classifier, encoder, text]
- notebook: positions
  grid: {profile: paper}
- notebook: speed
  grid: {profile: paper}
