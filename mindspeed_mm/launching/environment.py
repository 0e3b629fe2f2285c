"""What a local rank needs in order to find the others, as torchrun provides it. Internal."""

import os
import socket
import sys

import torch.distributed as dist

from mindspeed_mm.parallel.mesh import liveness

LOOPBACK = "127.0.0.1"


def listen(*, other_hosts: bool = False) -> socket.socket:
    """Listen at a port that the system picks: on loopback, unless other hosts must reach it."""
    if other_hosts and socket.has_dualstack_ipv6():
        return socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("" if other_hosts else LOOPBACK, 0))


def host_store(*, other_hosts: bool = False) -> dist.TCPStore:
    """Start a store for ranks to meet at, on a port that is never free in between.

    Left to itself, a `TCPStore` listens on every interface.
    """
    listener = listen(other_hosts=other_hosts)
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    store.set(liveness.HOSTED_APART, "")
    return store


def rank_environment(rank: int, world_size: int) -> dict[str, str]:
    """torchrun's variables for a job on one host, with gloo kept to loopback."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
        "GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", loopback),
    }
