"""The recording of the gated delta net."""

from functools import partial

import pytest

from mindspeed_mm.models.common.delta_net import GatedDeltaNet
from mindspeed_mm.parallel import Schedule
from tests.recorded.inputs import normal

LAYERS = {
    "gated_delta_net": (
        partial(GatedDeltaNet, 12, 3, 6, 4, 8),
        normal(70, 2, 12),
        {"sequence_dims": 0},
    )
}


@pytest.mark.parametrize("name", LAYERS)
def test_layer(golden, name):
    build, inputs, sharding = LAYERS[name]
    golden.module(build, inputs, **sharding, name=name, tp=2, cp=2, schedule=Schedule(overlap=True))
