"""A rank's log of the collectives that it starts and waits for."""

from contextlib import ExitStack, contextmanager
from itertools import count
from unittest import mock

import torch.distributed as dist

from mindspeed_mm import backends
from mindspeed_mm.parallel.exchanges import transport
from mindspeed_mm.parallel.exchanges.asynchronous import Collective


@contextmanager
def events(kernels=False):
    """Yield a list of ("start", number, name, group size), ("wait", number) and ("host",).

    Args:
        kernels: also note ("kernel",) for each call of attention, forward and backward.
    """
    log, numbers = [], count()
    launch, attention, between_hosts = Collective.launch, backends.attention, dist.all_to_all_single

    def logged_launch(collective, x):
        number = next(numbers)
        log.append(("start", number, collective.name, collective.group.size))
        with mock.patch.object(dist, "all_to_all_single", between_hosts):
            wait = launch(collective, x)
        return lambda: log.append(("wait", number)) or wait()

    def logged_message(*args, **kwargs):
        log.append(("host",))
        return between_hosts(*args, **kwargs)

    def logged_attention(*args, **kwargs):
        log.append(("kernel",))
        out = attention(*args, **kwargs)
        out.register_hook(lambda _: log.append(("kernel",)))
        return out

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(Collective, "launch", logged_launch))
        stack.enter_context(mock.patch.object(dist, "all_to_all_single", logged_message))
        if kernels:
            stack.enter_context(mock.patch.object(backends, "attention", logged_attention))
        yield log


def native_collectives(enabled=True):
    """Have gloo take the all-gather and reduce-scatter that NCCL and HCCL would."""
    return mock.patch.object(transport, "has_native_collectives", lambda group: enabled)
