"""Seed all global generators at once."""

from __future__ import annotations

import operator
import random

import numpy as np
import torch

from mindspeed_mm import backends


def set_random_seed(seed: int) -> None:
    """Seed Python, numpy, torch and this rank's device. Give every rank the same seed."""
    seed = operator.index(seed)  # Python's generator takes no numpy integer
    if not 0 <= seed < 2**32:
        raise ValueError(f"seed={seed} must be from 0 to 2**32 - 1, as numpy takes no other.")
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    backends.seed_device(seed)
