# The compiler of the CUDA kernels. ./dev installs it into .env/nvcc, because UCX ties the build's own
# environment to CUDA 13, whose kernels a driver for CUDA 12 cannot load.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - cuda-cudart-dev=12.9.79
  - cuda-nvcc-impl=12.9.86
