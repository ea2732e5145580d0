"""Run each script as a module from the repository's root: `python -m benchmarks.soak`."""

import sys
from pathlib import Path

# The soak and the check of a device use the tests' oracles.
sys.path.append(str(Path(__file__).parent.parent / "tests"))
