"""The modules that add a low-rank term to a linear map. They need no communication. Internal."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mindspeed_mm import backends
from mindspeed_mm.checkpoint.held import Held
from mindspeed_mm.models.common.dropout import Dropout
from mindspeed_mm.models.common.matmul import LowRank
from mindspeed_mm.parallel import ParallelContext, Partition, local_parameter
from mindspeed_mm.parallel.parameters.shard import Shard, shards_of
from mindspeed_mm.parallel.parameters.sharding import declare_shard
from mindspeed_mm.parallel.parameters.weights import is_fully_sharded, local_piece
from mindspeed_mm.parallel.partition import Span
from mindspeed_mm.random.weights import init_normal_

_ALIGNMENT = 8  # every fused grouped matmul takes widths that are multiples of it


class Options(NamedTuple):
    rank: int
    scale: float
    dropout: float = 0.0
    dtype: torch.dtype | None = None  # by default that of the layer


class Adapter(nn.Module):
    """Adds `scale * up @ down` to the `rows` of a weight.

    The factor that shares the weight's sharded dim is sharded like it. The other is replicated.
    For a stack of experts, both factors are stacks too, and are sharded like it.

    Attributes:
        attribute: the name of the weight in its module.
        strength: a further factor for one call of the model, which is never stored.
    """

    added_after_build = True  # so `materialize` draws it after the model's own weights
    stored_settings = ("scale",)  # see `ModelState`

    def __init__(
        self,
        owner: nn.Module,
        rows: Span,
        options: Options,
        parallel: ParallelContext,
        attribute: str = "weight",
    ) -> None:
        super().__init__()
        self.rows, self.attribute = rows, attribute
        self.in_features = full_shape(owner, attribute)[-1]
        self.scale, self.strength = options.scale, 1.0
        self.dropout = Dropout(options.dropout, whole=True, parallel=parallel)
        weight, shard = getattr(owner, attribute), shards_of(owner).get(attribute)
        device = parallel.device if is_fully_sharded(weight) and not weight.is_meta else None
        like: dict[str, Any] = {"dtype": options.dtype, "device": device}
        *stack, _, width = weight.shape
        piece, height = local_piece(weight), rows.size if stack else local_height(owner, rows)
        self.down = nn.Parameter(piece.new_empty((*stack, options.rank, width), **like))
        self.up = nn.Parameter(piece.new_empty((*stack, height, options.rank), **like))
        if shard is not None and stack:
            declare_shard(self, "down", shard)
            declare_shard(self, "up", shard)
        elif shard is not None and shard.dim == 0:
            declare_shard(self, "up", _shard_of_rows(shard, rows))
        elif shard is not None:
            declare_shard(self, "down", shard)
        self.register_state_dict_post_hook(_note_scale)
        self.register_load_state_dict_pre_hook(_restore_scale)
        self.train(owner.training)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init_normal_(self, "down", 1 / math.sqrt(3 * self.in_features))  # nn.Linear's variance
        nn.init.zeros_(self.up)

    @property
    def rank(self) -> int:
        return self.down.shape[-2]

    @property
    def drops(self) -> bool:
        return self.dropout.training and self.dropout.p > 0

    def held(self, factor: str) -> Held:
        """Describe this rank's shard of "down" or "up"."""
        return Held(getattr(self, factor), shards_of(self).get(factor))

    def low_rank(self) -> LowRank:
        down, up = (
            local_parameter(self, name) if name in shards_of(self) else getattr(self, name)
            for name in ("down", "up")
        )
        return LowRank(down, up, self.scale * self.strength)

    def forward(self, x: Tensor) -> Tensor:
        x = self._dropped(x)
        return self.low_rank()(x)

    def _dropped(self, x: Tensor) -> Tensor:
        if self.drops:
            # A linear layer does not know which tokens it has. The ranks of a replica draw one
            # mask, so that a replicated input gives a replicated output.
            tokens = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
            x = self.dropout(tokens, partition=Partition((len(tokens),))).view(x.shape)
        return x

    def extra_repr(self) -> str:
        return f"rank={self.rank}, scale={self.scale}"


class StackAdapter(Adapter):
    """An adapter for each expert: `down` is `[E/ep, rank, in]`, and `up` is `[E/ep, out, rank]`."""

    def forward(  # type: ignore[override]
        self, rows: Tensor, counts: Tensor, host_counts: Sequence[int] | None
    ) -> Tensor:
        """Return the term of rows that are sorted by expert, as `GroupedExperts` takes them."""
        rows, term = self._dropped(rows), self.low_rank()
        # As in PEFT, wide factors multiply in the experts' dtype. CUDA fuses no other.
        down, up = term.down.to(rows.dtype), term.up.to(rows.dtype)
        if lacking := -self.rank % _ALIGNMENT:
            down, up = F.pad(down, (0, 0, 0, lacking)), F.pad(up, (0, lacking))
        narrow = backends.grouped_matmul(rows, down.mT, counts, host_counts=host_counts)
        return backends.grouped_matmul(narrow * term.scale, up.mT, counts, host_counts=host_counts)


def _note_scale(adapter: Adapter, state: Any, prefix: str, metadata: dict[str, Any]) -> None:
    """It gets no key, since programs take each key of an adapter for a parameter."""
    metadata["scale"] = adapter.scale


def _restore_scale(
    adapter: Adapter, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    exported = state.pop(f"{prefix}scale", None)
    adapter.scale = metadata.get("scale", adapter.scale) if exported is None else float(exported)


class PartAdapters(nn.ModuleDict):
    """Adapters of their own for some parts of a fused weight, under the parts' numbers."""

    def __init__(self, adapters: Mapping[int, Adapter], heights: Sequence[int]) -> None:
        super().__init__({str(part): adapters[part] for part in sorted(adapters)})
        self._heights = list(heights)  # this rank's rows of each part

    @property
    def drops(self) -> bool:
        return any(adapter.drops for adapter in self.values())

    def low_rank(self) -> LowRank:
        """Return one term for the fused weight. Its `up` is block-diagonal."""
        terms: dict[str, LowRank] = {part: each.low_rank() for part, each in self.items()}  # type: ignore[operator]
        down = torch.cat([term.down for term in terms.values()])
        blocks, left = [], 0
        for part, height in enumerate(self._heights):
            if (term := terms.get(str(part))) is None:
                blocks.append(down.new_zeros(height, len(down)))
            else:
                right = len(down) - left - len(term.down)
                blocks.append(F.pad(term.up * term.scale, (left, right)))
                left += len(term.down)
        return LowRank(down, torch.cat(blocks), 1.0)

    def forward(self, x: Tensor) -> Tensor:
        if not self.drops:
            return self.low_rank()(x)
        terms = {part: adapter(x) for part, adapter in self.items()}
        like = next(iter(terms.values()))
        by_part = [
            terms[str(part)] if str(part) in terms else like.new_zeros(*x.shape[:-1], height)
            for part, height in enumerate(self._heights)
        ]
        return torch.cat(by_part, -1)


def adapters_of(owner: nn.Module) -> list[Adapter]:
    adapter = getattr(owner, "adapter", None)
    members = adapter.values() if isinstance(adapter, nn.ModuleDict) else [adapter]
    return [each for each in members if isinstance(each, Adapter)]


def attach(linear: Any, adapter: nn.Module) -> None:
    if not hasattr(linear, "adapter"):  # an nn.Linear, which does not know of adapters
        linear.register_forward_hook(_add_term)
    linear.adapter = adapter


def detach(linear: Any) -> None:
    del linear.adapter  # a registered None would let load_state_dict pass over its keys
    linear.adapter = None


def _add_term(linear: Any, args: tuple, y: Tensor) -> Tensor:
    return y if linear.adapter is None else y + linear.adapter(*args).to(y.dtype)


def full_shape(owner: nn.Module, attribute: str = "weight") -> torch.Size:
    return Held(getattr(owner, attribute), shards_of(owner).get(attribute)).shape


def local_height(linear: nn.Module, rows: Span) -> int:
    """Return how many of the full weight's `rows` this rank holds."""
    shard = shards_of(linear).get("weight")
    if shard is None or shard.dim != 0:
        return rows.size
    return sum(span.within(rows).size for span in shard.local_spans)


def _shard_of_rows(shard: Shard, rows: Span) -> Shard:
    if rows.size == shard.length:
        return shard
    # The rows lie in one part, of which each rank has one span.
    spans = [max((s.within(rows) for s in own), key=lambda s: s.size) for own in shard.spans]
    return Shard.of(0, [spans], shard.group)


def merged_weight(weight: Tensor, term: LowRank) -> Tensor:
    """Return `weight + scale * up @ down` in at least float32, for a matrix or a stack."""
    add = torch.addmm if weight.dim() == 2 else torch.baddbmm
    wide = torch.promote_types(weight.dtype, torch.float32)
    with torch.autocast(weight.device.type, enabled=False):
        return add(weight.to(wide), term.up.to(wide), term.down.to(wide), alpha=term.scale)


def full_term(adapter: Adapter) -> LowRank:
    """Return an adapter as one device holds it. A collective."""
    return LowRank(adapter.held("down").gather(), adapter.held("up").gather(), adapter.scale)
