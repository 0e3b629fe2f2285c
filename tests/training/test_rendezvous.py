from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist

from mindspeed_mm.parallel.mesh.rendezvous import agree_on_attempt


def test_each_attempt_gets_a_new_name_whatever_the_last_left_behind():
    store = dist.HashStore()

    def attempt(ranks):
        with ThreadPoolExecutor(len(ranks)) as pool:
            minute = timedelta(minutes=1)
            return set(pool.map(lambda r: agree_on_attempt(store, r, len(ranks), minute), ranks))

    (first,) = attempt([0, 1, 2])
    with pytest.raises(TimeoutError, match=r"Only 1 of 3 ranks joined.* for ranks 1 and 2 in"):
        agree_on_attempt(store, 0, 3, timedelta(milliseconds=20))
    (second,) = attempt([3, 2, 1, 0])
    assert first != second


def test_a_late_rank_0_is_named():
    store = dist.HashStore()
    store.set_timeout(moment := timedelta(milliseconds=20))
    with pytest.raises(TimeoutError, match="for rank 0 in initialize_model_parallel"):
        agree_on_attempt(store, 1, 2, moment)
