"""Notice when a test starts a process group that needs all of torchrun's processes.

torch has no hook for that, so two of its functions are wrapped: a group first waits for its
members in the constructor of a `TCPStore`, or else in `_new_process_group_helper`.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch.distributed as dist

from mindspeed_mm.backends.torch_internals import group_maker


@contextlib.contextmanager
def before_group_of(size: int, notify: Callable[[], None]) -> Iterator[None]:
    """Call `notify` whenever this process is about to wait for a group of `size` ranks."""
    owner = os.getpid()

    def watched(function: Callable[..., Any], members: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if os.getpid() == owner and members(*args, **kwargs) == size > 1:
                notify()
            return function(*args, **kwargs)

        return wrapper

    maker = group_maker()
    new_store = watched(dist.TCPStore.__init__, _members_of_store)
    new_group = watched(getattr(*maker), _members_of_group)
    with (
        mock.patch.object(dist.TCPStore, "__init__", new_store),
        mock.patch.object(*maker, new_group),
    ):
        yield


def _members_of_store(
    self: Any, host_name: Any = None, port: Any = None, world_size: Any = None, *_: Any, **__: Any
) -> Any:
    return world_size


def _members_of_group(size: int, rank: int, ranks: Any, backend: Any, *_: Any, **__: Any) -> Any:
    return None if "fake" in str(backend) else size
