# What the emulator needs beyond the build's environment. ./dev installs it into .env/emulator.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - cuda-cudart-dev_linux-64=12.9.79
  - libboost=1.91.0
  - libboost-headers=1.91.0
