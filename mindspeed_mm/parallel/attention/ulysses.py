"""The exchange that trades a rank's chunk of all heads for more tokens of some. Internal."""

from __future__ import annotations

from torch import Tensor

from mindspeed_mm.parallel import schedule
from mindspeed_mm.parallel.context import ParallelContext
from mindspeed_mm.parallel.exchanges.exchange import Exchange, Pieces
from mindspeed_mm.parallel.mesh.group import Group
from mindspeed_mm.parallel.partition import Partition

from .heads import Heads
from .parts import Core


class UlyssesCore(Core):
    """A core whose heads are distributed over some CP ranks. A subclass supplies `attend`.

    Args:
        heads: the heads of this TP rank.
        queries: the CP ranks' chunks of the queries.
        keys: the same for keys and values.
        ulysses: the consecutive CP ranks that exchange heads.
    """

    def __init__(
        self,
        parallel: ParallelContext,
        heads: Heads,
        queries: Partition,
        keys: Partition,
        ulysses: Group,
    ) -> None:
        self.parallel, self.heads, self.ulysses = parallel, heads.static(), ulysses
        self.queries, self.keys = queries, keys
        self.groups, self.recomputes = (self.heads,), schedule.recomputes_head_groups(parallel)

    def divide_heads(self, like: Tensor, per_token: int, key_value_heads: int) -> None:
        """Divide the heads into as many groups as the schedule wants.

        Args:
            per_token: the elements of one position's queries.
            key_value_heads: of the TP rank with the most. All TP ranks make equally many groups,
                since each group may gather the input.
        """
        size = self.ulysses.size
        elements = self.queries.total // len(self.queries) * per_token
        overlap = size > 1 and schedule.overlaps(self.parallel, like, elements)
        most = schedule.most_head_groups(self.parallel, like, overlap)
        count = min(most, -(-key_value_heads // size))
        if count > 1:
            self.groups = self.heads.grouped(count, size)

    def exchanges(self, heads: Heads) -> tuple[Exchange, Exchange] | None:
        """Trade this rank's chunk of all `heads` for longer chunks of some of them.

        Each rank gets the key/value heads that its query heads read.
        """
        group, size = self.ulysses, self.ulysses.size
        if size == 1:
            return None
        shares, section = heads.distributed(size), self.parallel.cp_rank // size
        query_heads = Pieces.tiles(2, Partition(tuple(share.query.size for share in shares)))
        spans = tuple(share.key_value.within(heads.key_value) for share in shares)
        key_heads = Pieces(2, heads.key_value.size, spans)
        if sum(span.size for span in spans) == key_heads.length:  # no KV head goes to two ranks
            key_heads = Pieces.tiles(2, Partition(tuple(span.size for span in spans)))
        queries, keys = (
            Pieces.tiles(0, partition.section(section, size))
            for partition in (self.queries, self.keys)
        )
        return (
            Exchange("ulysses", group, query_heads, queries),
            Exchange("ulysses", group, key_heads, keys),
        )

    def share_of(self, heads: Heads) -> Heads:
        """Return those of a group's heads that the exchange brings to this rank."""
        return heads.distributed(self.ulysses.size)[self.ulysses.rank]
