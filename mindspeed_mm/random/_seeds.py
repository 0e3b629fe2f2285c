"""Seeding the global generators, and taking seeds from them."""

from __future__ import annotations

import operator
import random
import zlib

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


def draw_seed() -> int:
    """Take one draw from the default CPU generator, which recomputation replays."""
    return int(torch.randint(2**62, (), device="cpu"))


def generator_fingerprint() -> str:
    """Return a short text that is equal on ranks whose next `draw_seed` is equal."""
    return f"{zlib.crc32(torch.get_rng_state().numpy().tobytes()):08x}"
