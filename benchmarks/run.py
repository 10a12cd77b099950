"""Measures what docs/performance.md reports. Run it on an idle machine: `make benchmarks`, or name some parts."""

import os
import sys
import tempfile
from importlib import import_module

from harness import ENVIRONMENT

PARTS = ("peers", "overhead", "latency", "footprint", "scale", "simulation", "verification")

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(PARTS):
        sys.exit(f"There is no part {unknown.pop()!r}: the parts are {', '.join(PARTS)}.")
    os.environ.update(ENVIRONMENT)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for part in sys.argv[1:] or PARTS:
            import_module(part).main()
