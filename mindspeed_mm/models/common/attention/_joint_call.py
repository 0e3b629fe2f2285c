"""Prepare a call of attention over two streams of tokens."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from mindspeed_mm.models.common.streams import reorder_mask
from mindspeed_mm.parallel import Partition
from mindspeed_mm.parallel.exchanges.tokens import TokenAxes, TokenLayout
from mindspeed_mm.parallel.layer import ParallelLayer
from mindspeed_mm.parallel.mesh.topology import ALONE

from ._inputs import inspect_inputs, swapped
from ._masks import Scores, check_block_mask, four_dimensional
from .argument_types import Mask
from .call import (
    LocalTokens,
    Replicated,
    Stream,
    common_facts,
    kernel_settings,
    layouts_of,
    table_facts,
)
from .options import layout_name


class JointInput(NamedTuple):
    """One stream of a call. `layer` has its settings, under the names of `ParallelAttention`."""

    layer: Any
    x: Tensor
    rotary: Tensor | None
    partition: Partition | None
    whole: bool = False


def check_joint_call(
    owner: ParallelLayer,
    image: JointInput,
    text: JointInput,
    mask: Mask | None,
    *,
    replicated: Mapping[str, Any] | None = None,
    grid: Sequence[int] | None = None,
) -> list[TokenLayout]:
    """Check a call on all ranks, and return the layouts of its image and text tokens.

    Args:
        replicated: further inputs that must be the same on all ranks.
        grid: the frames, height and width that the caller states for the image.
    """
    layout, axes = layout_name(owner.sequence_dim), owner.token_axes
    text_axes = TokenAxes(ALONE, ALONE) if text.whole else axes

    def inspect() -> list[LocalTokens]:
        held = [inspect_inputs(s.layer, s.x, None, layout, s.rotary)[0] for s in (image, text)]
        batches = [swapped(s.x, layout).shape[1] for s in (image, text)]
        if batches[0] != batches[1]:
            raise ValueError(
                f"The image has batch size {batches[0]} and the text {batches[1]}, with "
                f"sequence_dim={owner.sequence_dim}. Give both the same batch and layout."
            )
        return held if grid is None else [held[0]._replace(grid=grid), held[1]]

    def common(shared: Replicated) -> dict[str, Any]:
        batch = swapped(image.x, layout).shape[1]
        shared.everywhere.update(kernel_settings(image.layer), mask=mask, **replicated or {})
        shared.add("image", image.x, axes)
        shared.add("text", text.x, text_axes)
        return (
            common_facts(image.x, batch, mask, None, image.layer._uses_dropout)
            | {"text's dtype": str(text.x.dtype)}
            | table_facts("image", image.rotary, image.layer.rope, axes, shared)
            | table_facts("text", text.rotary, text.layer.rope, text_axes, shared)
        )

    streams = [Stream("image", axes, image.partition), Stream("text", text_axes, text.partition)]
    return layouts_of(owner, "forward", streams, inspect, common)


def mask_in_rank_order(mask: Mask | None, scores: Scores, *streams: Partition) -> Mask | None:
    """Reorder a mask over one stream after another for ranks that each hold a slice of all."""
    if isinstance(mask, BlockMask):
        check_block_mask(mask, scores)
        return reorder_mask(mask, *streams)
    return None if mask is None else reorder_mask(four_dimensional(mask, scores), *streams)
