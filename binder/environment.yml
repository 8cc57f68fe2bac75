name: nbsafeloader
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pytorch-cpu
  - ipykernel
  - ipywidgets
  - matplotlib-base
  - scikit-learn
  - pip
