"""MindSpeed-MM's collectives, for ported code.

New code uses `split_sequence` and `gather_sequence` of its parallel context instead.

To agree with `reduce_gradients`, split with `"down"` and gather with `"up"`. Sizes may be uneven.
If you do not pass those of the pieces to join, the ranks gather them first, which waits for the
device.
"""

from ._collect import collect_tensors_across_ranks
from ._collectives import (
    all_to_all,
    all_to_all_SBH,
    gather_forward_split_backward,
    split_forward_gather_backward,
    split_forward_gather_backward_with_cp,
)
from ._packed import gather_sequence_chunks_to_packed_tensor, split_each_sequence_in_packed_tensor
from ._sizes import cal_split_sizes, cal_split_sizes_multi, split_tensor

__all__ = [
    "all_to_all",
    "all_to_all_SBH",
    "cal_split_sizes",
    "cal_split_sizes_multi",
    "collect_tensors_across_ranks",
    "gather_forward_split_backward",
    "gather_sequence_chunks_to_packed_tensor",
    "split_each_sequence_in_packed_tensor",
    "split_forward_gather_backward",
    "split_forward_gather_backward_with_cp",
    "split_tensor",
]
