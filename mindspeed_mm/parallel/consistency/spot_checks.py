"""Which calls run a check that is too expensive for every call, since it waits for the device.

Internal.
"""

from __future__ import annotations


class SpotCheck:
    """Picks calls 1, 2, 4, 8, ... of something that all ranks of a group do equally often."""

    def __init__(self) -> None:
        self._calls = 0

    def is_due(self) -> bool:
        """Count a call, and say whether it is to be checked."""
        self._calls += 1
        return self._calls & (self._calls - 1) == 0
