"""Random values that do not depend on the parallel layout.

Call `set_random_seed` with the same seed on every rank. All ranks must then make the same draws in
the same order, since each draw takes one number from torch's default CPU generator.
"""

from ._noise import rand_per_sample, randint_per_sample, randn_like
from ._seeding import set_random_seed
from ._states import (
    RandomState,
    get_current_random_state,
    get_synced_random_state,
    set_random_state,
)
from ._streams import RandomStates, branch_random_state, per_replica

__all__ = [
    "RandomState",
    "RandomStates",
    "branch_random_state",
    "get_current_random_state",
    "get_synced_random_state",
    "per_replica",
    "rand_per_sample",
    "randint_per_sample",
    "randn_like",
    "set_random_seed",
    "set_random_state",
]
