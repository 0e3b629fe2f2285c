"""The simplest cache that a decoder can generate with."""

import torch

from mindspeed_mm.backends import AttentionMask
from tests.reference import attention_written_out


class GrowingCache:
    """The keys and values of one sequence."""

    def __init__(self):
        self.stored = {}

    def attend(self, layer, q, k, v):
        if layer in self.stored:
            k, v = (torch.cat(pair) for pair in zip(self.stored[layer], (k, v), strict=True))
        self.stored[layer] = k, v
        k, v = map(layer.local_heads.for_kernel, (k, v))
        return attention_written_out(q, k, v, AttentionMask(after=0)).to(q.dtype)
