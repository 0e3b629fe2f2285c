"""The layers that models are built from.

Shapes use these letters: `b` batch, `s` sequence length, `t` text length, `d` width, `h` heads, `e`
head size. `s/cp` is one context-parallel (CP) rank's chunk of the sequence, and `h/tp` is one
tensor-parallel (TP) rank's heads. Under sequence parallelism each chunk is sharded again over the
TP ranks, which is written `s/(cp tp)`. Shards may be uneven or empty.

A layer's `state_dict()` holds this rank's shards. Its `load_state_dict` takes those, or full
tensors.
"""

from .module import MultiModalModule

__all__ = ["MultiModalModule"]  # each module has its own too
