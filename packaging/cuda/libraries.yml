# What inspan loads at run time if it is there. ./dev installs it into .env/cuda, and beside an installed copy.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - libcublas=12.9.2.10
  - nccl=2.30.7.1
