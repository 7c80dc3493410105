"""`python benchmark.py --cfg FILE [KEY VALUE ...]` is `tta-bench run` for a checkout."""

import sys

from tta_methods.cli import main

if __name__ == "__main__":
    sys.exit(main(["run", *sys.argv[1:]]))
