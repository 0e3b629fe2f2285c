"""The layouts in which the joint, sparse and diffusion layers are tested."""

import pytest

from mindspeed_mm.parallel import Schedule

LAYOUTS = {
    "cp2": {"cp": 2},
    "tp2-cp2": {"tp": 2, "cp": 2},
    "tp2-no-sp": {"tp": 2, "sequence_parallel": False},
    "ring2": {"cp": 2, "context_parallel_algo": "megatron_cp_algo"},
    "ring3": {"cp": 3, "context_parallel_algo": "megatron_cp_algo"},
    "hybrid": {
        "cp": 4,
        "context_parallel_algo": "hybrid_cp_algo",
        "ulysses_degree_in_cp": 2,
        "schedule": Schedule(overlap=True),
    },
}

layouts = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
