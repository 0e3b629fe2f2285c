import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from mindspeed_mm.parallel import GlobalBatchSampler
from mindspeed_mm.random import set_random_seed
from mindspeed_mm.testing import run_ranks


def two_epochs(_=None):
    sampler = GlobalBatchSampler(range(14), 4, seed=5)
    return [*sampler, *sampler]


def test_replicas_share_out_the_batches_of_one_device():
    a, b, c, d = run_ranks(two_epochs, cp=2, dp=2)
    assert (a, c) == (b, d)
    assert [first + second for first, second in zip(a, c, strict=True)] == two_epochs()


def test_epochs_differ_and_repeat_no_sample():
    epochs = torch.tensor(two_epochs()).view(2, 12).tolist()
    assert epochs[0] != epochs[1]
    assert [len(set(epoch)) for epoch in epochs] == [12, 12]
    loader = DataLoader(range(5), batch_sampler=GlobalBatchSampler(5, 2, shuffle=False))
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]


def test_it_resumes_in_the_middle_of_an_epoch():
    sampler, resumed = (GlobalBatchSampler(14, 4, seed=5) for _ in range(2))
    sampler.set_epoch(1)
    next(iter(sampler))
    resumed.load_state_dict(sampler.state_dict())
    assert list(resumed) == two_epochs()[4:]
    with pytest.raises(ValueError, match="global_batch_size=4, but this one 2"):
        GlobalBatchSampler(14, 2, seed=5).load_state_dict(sampler.state_dict())


def test_a_batch_that_cannot_be_shared_out_is_refused():
    with pytest.raises(ValueError, match="global_batch_size=3 must be a multiple of the 2"):
        run_ranks(lambda _: GlobalBatchSampler(14, 3), dp=2)
    with pytest.raises(ValueError, match="to the 2 samples"):
        GlobalBatchSampler(2, 4)


def test_numpy_integers_serve_as_length_and_seed():
    assert list(GlobalBatchSampler(np.int64(8), 4)) == list(GlobalBatchSampler(8, 4))
    set_random_seed(np.int64(3))
    assert torch.initial_seed() == 3
