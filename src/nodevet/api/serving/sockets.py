"""Opens a service's listening sockets, and never takes over one that is in use."""

import asyncio
import contextlib
import os
import socket
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nodevet.api import gate
from nodevet.api.endpoint import Endpoint
from nodevet.api.folders import make_folder
from nodevet.errors import BadInput
from nodevet.runtime import locks

ACCEPT_AT_ONCE = 32  # asyncio accepts this many before it serves anyone
BACKLOG = 4096
HANDSHAKE = 20.0  # seconds


async def listen(
    stack: contextlib.ExitStack,
    endpoint: Endpoint,
    factory: Callable[[], asyncio.BaseProtocol],
    tls: ssl.SSLContext | None = None,
) -> None:
    loop = asyncio.get_running_loop()
    try:
        if endpoint.path:
            bound = _bind(stack, Path(endpoint.path))
            server = await loop.create_unix_server(factory, sock=bound, backlog=ACCEPT_AT_ONCE)
        else:
            secure: dict[str, Any] = {"ssl": tls, "ssl_handshake_timeout": HANDSHAKE} if tls else {}
            server = await loop.create_server(factory, endpoint.host, endpoint.port, backlog=ACCEPT_AT_ONCE, **secure)
    except OSError as error:
        raise BadInput(f"cannot listen on {endpoint}: {error.strerror or error}") from None
    stack.callback(server.close)
    for listener in server.sockets:
        with listener.dup() as same:
            same.listen(BACKLOG)


def _bind(stack: contextlib.ExitStack, path: Path) -> socket.socket:
    make_folder(path.parent, 0o755)
    stack.callback(os.close, locks.lock_file(path.with_name(path.name + gate.LOCK_SUFFIX), f"the socket {path}"))
    if os.path.lexists(path):
        if not path.is_socket():
            raise BadInput(f"{path} exists and is not a socket; choose another endpoint")
        try:
            gate.connect(str(path), 1).close()
        except ConnectionRefusedError:
            path.unlink()
        else:
            raise BadInput(f"another program is already listening on {path}")
    listener = stack.enter_context(socket.socket(socket.AF_UNIX))
    # Anyone on the node may ask. The file stays when we stop: NVRx never calls a socket that it once found missing.
    mask = os.umask(0o111)
    try:
        listener.bind(str(path))
    finally:
        os.umask(mask)
    return listener
