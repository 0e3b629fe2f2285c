"""The entry point of `python -m mindspeed_mm.cli`, which torchrun needs."""

import sys

from . import main

if __name__ == "__main__":
    sys.exit(main())
