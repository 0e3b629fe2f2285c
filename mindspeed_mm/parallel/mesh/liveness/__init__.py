"""When a job stops, name the rank that the others wait for.

The message also names the step that they wait in.

No collective is timed or announced. A thread reads the counts that the process groups keep anyway,
and leaves them in the rendezvous store, where they are read only once something is overdue.

Internal.
"""

from ._errors import MissingRankError as MissingRankError
from ._errors import explained as explained
from ._errors import raise_if_rank_is_missing as raise_if_rank_is_missing
from ._monitor import Monitor as Monitor
from ._monitor import leave_all as leave_all
from ._monitor import listeners as listeners
from ._monitor import what_is_awaited as what_is_awaited
from ._places import lost_peer as lost_peer
from ._store import HOSTED_APART as HOSTED_APART
