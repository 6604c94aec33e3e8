# conda env create -f environment.yml && conda activate rgpr && pip install --no-deps -e .
name: rgpr
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - pip
  - pytorch>=2.11
  - torchvision>=0.26
  - numpy>=1.26
  - scipy>=1.12
  - safetensors>=0.4.3
  - tqdm>=4.66
  - gpytorch>=1.14
  - filelock>=3.13
  - huggingface_hub>=0.24
  - ipykernel>=6.29
  - ipython>=8.20
  - ipywidgets>=8.1
  - jinja2>=3.1
  - jupyterlab>=4.2
  - latex2mathml>=3.77
  - matplotlib-base>=3.9
  - mlxtend>=0.23
  - nbconvert-core>=7.16
  - nbformat>=5.10
  - pandas>=2.2
  - papermill>=2.6
  - pillow>=10
  - pygments>=2.17
  - scikit-learn>=1.5
  - seaborn-base>=0.13
  - timm>=1.0.16
