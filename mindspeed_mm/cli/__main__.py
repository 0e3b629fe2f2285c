"""For `python -m mindspeed_mm.cli`, and so for `torchrun -m mindspeed_mm.cli`."""

import sys

from . import main

if __name__ == "__main__":
    sys.exit(main())
