"""When a job stops, name the rank that the others wait for, and the step that they wait in.

No collective is timed or announced. A thread reads the counts that the process groups keep anyway,
and leaves them in the rendezvous store, where they are read only once something is overdue.
"""

from .board import HOSTED_APART
from .errors import MissingRankError, explained, raise_if_rank_is_missing
from .monitor import Monitor, leave_all, listeners, what_is_awaited
from .places import lost_peer

__all__ = [
    "HOSTED_APART",
    "MissingRankError",
    "Monitor",
    "explained",
    "leave_all",
    "listeners",
    "lost_peer",
    "raise_if_rank_is_missing",
    "what_is_awaited",
]
