"""What tests ask of other processes: whether they live, and which port they may take."""

import socket
from pathlib import Path


def gone(pid):
    """A zombie counts."""
    try:
        return not Path(f"/proc/{pid}/cmdline").read_bytes()
    except (FileNotFoundError, ProcessLookupError):
        return True


def free_port():
    """It is left in TIME_WAIT, so for a minute the kernel picks it for nobody else. SO_REUSEADDR can still bind it."""
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()):
        listener.accept()[0].close()
        return listener.getsockname()[1]
