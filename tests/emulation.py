"""Reads what the emulator has counted."""

import json
import subprocess
from pathlib import Path


def read_counts(emulator, file):
    """`file` is the one that INSPAN_EMULATOR_COUNTS names. The program may still be running."""
    reader = Path(emulator["INSPAN_CUDA_KERNELS"]).with_name("emulator-counts")
    return json.loads(subprocess.check_output([reader, file], timeout=10))
