"""Where the experts of one mixture are. Internal."""

from __future__ import annotations

from typing import NamedTuple

from mindspeed_mm.parallel.mesh.group import Group
from mindspeed_mm.parallel.partition import Partition


class Placement(NamedTuple):
    """Which rank of the EP group holds which experts.

    Attributes:
        mixture: a number by which the ranks can tell that they call the same mixture.
    """

    experts: Partition
    group: Group
    mixture: int
