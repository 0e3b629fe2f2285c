"""The least that a delta net needs to generate."""

from itertools import accumulate

import torch


class Cache:
    """The states of one layer, for a fixed number of sequences."""

    def __init__(self, layer, sequences):
        like, (conv, state) = layer.A_log, layer.state_shapes()
        wide = torch.promote_types(like.dtype, torch.float32)
        self.conv = like.new_zeros(sequences, *conv)
        self.state = like.new_zeros(sequences, *state, dtype=wide)

    def feeding(self, lengths):
        self.bounds = (0, *accumulate(lengths))
        return self

    def recurrent_states(self, layer):
        return self

    def read(self):
        return self.conv, self.state

    def write(self, conv, state):
        for new, old in ((conv, self.conv), (state, self.state)):
            assert (new.shape, new.dtype) == (old.shape, old.dtype)
        self.conv, self.state = conv, state
