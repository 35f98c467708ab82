"""`python -m jaxckpt`."""

import sys

from jaxckpt.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
