"""Whether a TCP port answers."""

import asyncio

from nodevet.host.view import Host


async def refusal(host: Host, name: str, port: int) -> str:
    """Why no connection can be made, or "". Raises `Hung` if resolving the name does."""
    # The child gives up just before the deadline, so that it lives to serve again.
    seconds = min(max(host.deadline - asyncio.get_running_loop().time(), 0.01) * 0.9, 3600)
    return str(await host.probe(f"{name} port {port}", "connect", name.encode(), port, seconds))
