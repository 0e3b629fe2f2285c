"""Seed all global generators at once."""

from __future__ import annotations

import operator
import random

import numpy as np
import torch

from mindspeed_mm import backends


def set_random_seed(seed: int) -> None:
    """Seed the generators of Python, numpy, torch and this rank's device.

    Call it with the same seed on every rank, before building the model. Our layers derive what must
    differ between ranks from that one seed.

    Args:
        seed: An integer from 0 to `2**32 - 1`.
    """
    seed = operator.index(seed)  # Python's generator takes no numpy integer
    if not 0 <= seed < 2**32:
        raise ValueError(f"seed={seed} must be from 0 to 2**32 - 1, as numpy takes no other.")
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    backends.seed_device(seed)
