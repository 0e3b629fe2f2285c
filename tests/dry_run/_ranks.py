"""Rank processes that see the counting CANN. They are kept, as torch_npu is slow to import."""

import atexit
import contextlib
import functools
import os
import sys
from unittest import mock

import pytest

from mindspeed_mm import testing
from mindspeed_mm.testing.ranks import pool as _pool
from mindspeed_mm.testing.ranks import run as _ranks

from ._install import Installation, install


def run_dry(function, *args, fresh=False, **layout):
    """`mindspeed_mm.testing.run_ranks` on up to 8 dry NPUs. Skips the test where there are none.

    Args:
        fresh: use new processes and end them afterwards, for a function that patches torch.
    """
    __tracebackhide__ = True
    installation = _installation()
    path = [*sys.path, str(installation.wheel)]
    with mock.patch.dict(os.environ, dry_environment()), mock.patch.object(sys, "path", path):
        pool = _shared_pool()
        with mock.patch.object(_ranks, "shared_pool", lambda: pool), contextlib.ExitStack() as end:
            if fresh:
                pool._stop_ranks()
                end.callback(pool._stop_ranks)
            return testing.run_ranks(function, *args, **layout)


def dry_environment():
    """The variables with which a new Python process finds eight dry NPUs."""
    installation = _installation()

    def with_first(variable, value):
        return {variable: os.pathsep.join(filter(None, [str(value), os.environ.get(variable)]))}

    return {
        **with_first("PYTHONPATH", installation.wheel),
        **with_first("LD_LIBRARY_PATH", installation.library.parent),
        **with_first("LD_PRELOAD", installation.library),
        "MINDSPEED_MM_DEVICE": "npu",
        "TASK_QUEUE_ENABLE": "0",  # kernels reach CANN at once and in order, not from a thread
    }


def _installation():
    if not isinstance(installation := install(), Installation):
        pytest.skip(installation)
    return installation


@functools.cache
def _shared_pool():
    pool = _pool.Pool()  # its ranks are forked: unlike the real driver, ours survives that
    atexit.register(pool.close)
    return pool
