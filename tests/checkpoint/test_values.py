"""What goes into `extra` comes back with the same types and values."""

import argparse
from collections import Counter, OrderedDict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from mindspeed_mm.checkpoint import full_state_dict, load, save
from mindspeed_mm.models.common.checkpoint import load_checkpoint
from mindspeed_mm.parallel import GlobalBatchSampler
from mindspeed_mm.random import RandomStates, get_current_random_state

leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
keys = st.integers() | st.sampled_from(["type", "items", "1", "weight"]) | st.tuples(st.integers())
values = st.recursive(
    leaves,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner),
    max_leaves=12,
)


def round_trip(folder, extra):
    save(folder, nn.Linear(1, 1), extra=extra)
    return load(folder, nn.Linear(1, 1))


@settings(max_examples=25)
@given(values)
def test_nested_plain_values(tmp_path_factory, extra):
    assert repr(round_trip(tmp_path_factory.mktemp("run"), extra)) == repr(extra)


def test_other_types_of_values(tmp_path):
    extra = [
        *(Counter({3: 1}), OrderedDict(b=1, a=2), deque([1], maxlen=4), {1}, frozenset("a")),
        *(np.float64(0.1), np.int16(3), np.bool_(True), np.arange(6).reshape(2, 3).T[::-1]),
        *(2j, 2**80, "\udc80 图像", Path("a/b"), torch.bfloat16, torch.Size([2, 3])),
    ]
    assert repr(round_trip(tmp_path, extra)) == repr(extra)
    states = RandomStates({"noise": get_current_random_state()})
    assert round_trip(tmp_path, states)["noise"] == states["noise"]


def test_tensors_of_any_dtype_and_stride(tmp_path):
    x = torch.randn(3, 5, dtype=torch.float64)
    dtypes = [torch.bool, torch.bfloat16, torch.int64, torch.complex128, torch.complex64]
    extra = [x.to(dtype) for dtype in dtypes]
    extra += [
        x.T,
        x[:, 1],
        x[:1, 2],
        x[0, 0],
        x[:0],
        x[0].expand(2, 5),
        (x * 1j).conj()[0, 0],
        x,
        x,
    ]
    loaded = round_trip(tmp_path, extra)
    torch.testing.assert_close(loaded, extra, rtol=0, atol=0)
    loaded[-1].zero_()  # equal tensors are stored once, but come back apart
    assert loaded[-2].equal(x)


@pytest.mark.parametrize(
    "value", [argparse.Namespace(), len, np.array(["a"]), torch.eye(2).to_sparse()]
)
def test_what_needs_pickle_is_refused_by_its_place(tmp_path, value):
    with pytest.raises((TypeError, ValueError), match=r"extra\['a'\]\[1\] is a"):
        save(tmp_path / "run", nn.Linear(1, 1), extra={"a": [0, value]})
    assert not list(tmp_path.iterdir())


class Counting(nn.Linear):
    calls = 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def test_a_modules_extra_state_and_another_dtype(tmp_path):
    model, narrow = nn.Sequential(Counting(2, 3)), nn.Sequential(Counting(2, 3)).bfloat16()
    model[0].calls = 4
    save(tmp_path, model)
    load(tmp_path, narrow)
    assert narrow[0].calls == 4
    assert narrow[0].weight.equal(model[0].weight.bfloat16())
    assert list(full_state_dict(model)) == ["0.weight", "0.bias"]


def test_wrong_calls_name_the_remedy_and_change_no_weight(tmp_path):
    save(tmp_path, nn.Linear(2, 2), extra={"sampler": GlobalBatchSampler(8, 4)})
    model = nn.Linear(2, 2)
    before = model.weight.clone()
    with pytest.raises(ValueError, match="saved sampler has global_batch_size=4"):
        load(tmp_path, model, into={"sampler": GlobalBatchSampler(8, 2)})
    with pytest.raises(ValueError, match=r"Read it with mindspeed_mm\.checkpoint\.load"):
        load_checkpoint(model, tmp_path)
    for call in (save, load):
        with pytest.raises(TypeError, match=r"got OrderedDict\. Pass the model itself"):
            call(tmp_path, model.state_dict())
    assert torch.equal(model.weight, before)
