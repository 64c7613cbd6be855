"""Whether a TCP port answers."""

import asyncio

from nodevet.host import socket_probes
from nodevet.host.view import Host


async def find_connect_problem(host: Host, name: str, port: int) -> str | None:
    """Why no connection can be made, if none can. Raises `Hung` if resolving the name does."""
    # The child gives up just before the deadline, so that it lives to serve again.
    seconds = min(max(host.deadline - asyncio.get_running_loop().time(), 0.01) * 0.9, 3600)
    return await host.probe(f"{name} port {port}", socket_probes.find_connect_problem, name.encode(), port, seconds)
