"""Run the command as ``python -m slrfast``."""

import sys

from slrfast._cli import main

if __name__ == "__main__":
    sys.exit(main())
