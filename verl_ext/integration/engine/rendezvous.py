"""A rendezvous for ranks that listens on the master's address alone. torch's listens on every interface."""

import os
import socket
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

SCHEME = "verlext"


def _meet(
    url: str, timeout: timedelta = timedelta(minutes=30), **_: Any
) -> Iterator[tuple[dist.Store, int, int]]:
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    listener = None
    if rank == 0:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address, port), family=family).detach()
    yield dist.TCPStore(address, port, ranks, rank == 0, timeout, master_listen_fd=listener), rank, ranks


dist.register_rendezvous_handler(SCHEME, _meet)
