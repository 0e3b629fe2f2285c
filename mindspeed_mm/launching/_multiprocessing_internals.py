"""Every use of the undocumented parts of `multiprocessing`, each with its reason.

A rank of `launch` comes from our fork server, but behaves like a `multiprocessing.Process`: it has
the caller's script, takes the same arguments, and exits in the same way.
"""

import multiprocessing
import os
import pickle
from collections.abc import Callable
from multiprocessing import context, resource_sharer, spawn
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace
from typing import Any


def interpreter() -> list[str]:
    """Return the command of this Python, with flags such as `-O`. Nothing public lists them."""
    command = spawn.get_command_line()
    return [os.fsdecode(word) for word in command[: command.index("-c")]]


def dumps_for_child(value: object) -> tuple[bytes, bytes]:
    """Pickle `value` for one child, along with this process's script, folder and import path.

    Queues and locks refuse to be pickled unless a process is being spawned.
    """
    spawning: Any = SimpleNamespace(duplicate_for_child=lambda fd: fd, DupFd=resource_sharer.DupFd)
    context.set_spawning_popen(spawning)
    try:
        preparation = spawn.get_preparation_data("rank")
        return bytes(ForkingPickler.dumps(preparation)), bytes(ForkingPickler.dumps(value))
    finally:
        context.set_spawning_popen(None)


def loads_in_child(preparation: bytes, pickled: bytes) -> Any:
    """Import the parent's script, then unpickle what `dumps_for_child` has pickled."""
    process: Any = multiprocessing.current_process()
    process._inheriting = True  # a script without a `__main__` guard fails instead of launching
    try:
        spawn.prepare(pickle.loads(preparation))
        return pickle.loads(pickled)
    finally:
        del process._inheriting


def run_as_child(function: Callable[[], None], start_method: str) -> int:
    """Call `function`, wait for the threads and processes that it started, and return an exit code.

    A forked process leaves through `os._exit`, which would skip that wait.
    """
    children: Any = multiprocessing.get_context(start_method)
    return children.Process(target=function)._bootstrap()
