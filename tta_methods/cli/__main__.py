"""`python -m tta_methods.cli` is `tta-bench`."""

import sys

from tta_methods.cli import main

if __name__ == "__main__":
    sys.exit(main())
