"""Close the process groups of a rank that has finished its work. Internal."""

from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

import torch.distributed as dist

from mindspeed_mm.backends.torch_internals import open_groups, reset_compiler
from mindspeed_mm.parallel.mesh.process_groups import disconnect
from mindspeed_mm.parallel.open_contexts import destroy_all, finish_all
from mindspeed_mm.parallel.parameters.fsdp_internals import forget_meshes

_LINGER = 1.0  # seconds for which a rank that has returned keeps its connections


def leave_when_dismissed(connection: Connection) -> None:
    """Leave the groups once every rank is through, or soon: another may be waiting for this one."""
    connection.poll(_LINGER)  # a peer may still be connecting to a group that we have just made
    leave_groups()
    connection.recv()


def leave_groups() -> None:
    finish_all()
    # Closing a gloo group waits out a poll, and so does freeing it. All groups do both at once.
    references = [[group] for group in open_groups()]
    with ThreadPoolExecutor(max(len(references), 1)) as threads:
        list(threads.map(disconnect, open_groups()))  # the program may still refer to its own
        destroy_all()
        if dist.is_initialized():
            dist.destroy_process_group()
        threads.map(list.clear, references)
    # Both caches refer to groups by name, and the next task uses the same names for others.
    forget_meshes()
    reset_compiler()
