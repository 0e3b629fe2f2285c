"""Seeds and random values that do not depend on the layout."""

from ._seeds import set_random_seed

__all__ = ["set_random_seed"]
