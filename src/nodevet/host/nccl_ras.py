"""Asks NCCL's RAS for the state of a job's ranks. It listens in one of the job's processes, from NCCL 2.24 on."""

import contextlib
import socket
import time
from collections.abc import Iterable

import psutil

from nodevet.host.job_processes import FoundProcess

DEFAULT_PORT = "28028"
TIMEOUT = 20.0  # RAS itself waits 5 s for each rank that is slow to answer
MAX_BYTES = 500_000


def read_status(processes: Iterable[FoundProcess]) -> str:
    """The status for the whole job, or "" if none of these processes serves it. Another job's port is left alone."""
    for process, environment in processes:
        port = environment.get("NCCL_RAS_ADDR", DEFAULT_PORT).rpartition(":")[2]
        with contextlib.suppress(psutil.Error, OSError):
            for each in process.net_connections("tcp"):
                if each.status == psutil.CONN_LISTEN and each.laddr and str(each.laddr.port) == port:
                    return _ask(each.laddr.ip, each.laddr.port)
    return ""


def _ask(address: str, port: int) -> str:
    reply, deadline = b"", time.monotonic() + TIMEOUT
    with socket.create_connection((address, port), TIMEOUT) as connection, contextlib.suppress(OSError):
        connection.sendall(b"verbose status\n")
        while len(reply) < MAX_BYTES and time.monotonic() < deadline and (chunk := connection.recv(65536)):
            reply += chunk
    return reply[:MAX_BYTES].decode(errors="replace")
