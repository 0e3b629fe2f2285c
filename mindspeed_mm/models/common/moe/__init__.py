"""Mixtures of experts, which drop no token.

In shapes, `E` is the number of experts and `k` the number that each token picks. `E/ep` is one
expert-parallel (EP) rank's share of the experts, which may be uneven or empty.
"""

from ._balancing import load_balancing_loss, update_balancing_bias
from ._block import MixtureOfExperts
from ._experts import GroupedExperts
from ._router import Router, Routing

__all__ = [
    "GroupedExperts",
    "MixtureOfExperts",
    "Router",
    "Routing",
    "load_balancing_loss",
    "update_balancing_bias",
]
