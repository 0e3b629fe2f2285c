"""The one route through attention: project, attend, project out.

This is where the parts' collectives are started and waited for. Their order follows from shapes,
settings and the layer's structure alone. A rank whose modules have hooks calls them on full
tensors, so it multiplies at other times, but starts and waits exactly as the others do:

1. For each stream: start the steps of the all-gather, wait for each, and reduce for the QK norm.
2. For each group of heads: start the all-to-alls of its queries, keys and values.
3. For each group: wait for those, attend, and start the all-to-all back. Then wait for these.
4. For each stream: start the steps of the reduce-scatter, and wait for each.

Without overlap there is one step and one group. Matmuls are put off until a collective needs their
result, so that each runs while the collective before it is in flight.

Internal.
"""

from ._driver import attend as attend
from ._driver import project as project
from ._driver import run as run
