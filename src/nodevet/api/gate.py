"""The job gates' way in: one line each way on the agent's socket, with next to nothing imported.

The request is `NODEVET/1 gate`, then any of `fresh`, `group=A,B` and `gpus=0,1`. The reply is the exit status, a
space and a sentence.
"""

import _socket
import posix

GREETING = b"NODEVET/1 "
SYSTEM_SOCKET = "/run/nodevet/agent.sock"
QUICK_TIMEOUT = 10.0
FRESH_TIMEOUT = 300.0


def fresh_timeout(groups: str) -> float:
    """Deep checks can take hours; each has a deadline of its own."""
    return 86400.0 if "deep" in groups.lower().split(",") else FRESH_TIMEOUT


def user_folder() -> str:
    """Node-local, and the same in every environment: a Slurm step has no usable XDG_RUNTIME_DIR."""
    return f"/tmp/nodevet-{posix.geteuid()}"


def is_private(folder: str) -> bool:
    """Anyone can make a folder in /tmp, and could then answer in our agent's place."""
    try:
        info = posix.lstat(folder)
    except OSError:
        return False
    return info.st_uid == posix.geteuid() and info.st_mode & 0o170077 == 0o040000


def default_sockets() -> list[str]:
    """The user's agent, then the system's."""
    if posix.geteuid() and is_private(user_folder()):
        return [user_folder() + "/agent.sock", SYSTEM_SOCKET]
    return [SYSTEM_SOCKET]


def socket_path(endpoint: str) -> str:
    """The path that an endpoint names, or "" if it is `HOST:PORT`."""
    if endpoint[:5].lower() == "unix:":
        return endpoint[5:].removeprefix("//")
    return endpoint if "/" in endpoint or ":" not in endpoint else ""


def request(fresh: bool, groups: str, gpus: str | None) -> bytes:
    words = ["gate", "fresh" if fresh else "", groups and f"group={groups}", "" if gpus is None else f"gpus={gpus}"]
    return GREETING + " ".join("".join(word.split()) for word in words if word).encode(errors="replace") + b"\n"


def connect(path: str, timeout: float) -> _socket.socket:
    """Raises `OSError`."""
    connection = _socket.socket(_socket.AF_UNIX)
    try:
        # Python's own timeout would fail at once on a full backlog; the kernel's waits for room.
        limit = int(min(timeout + 1, QUICK_TIMEOUT)).to_bytes(8, "little") + bytes(8)
        connection.setsockopt(_socket.SOL_SOCKET, _socket.SO_SNDTIMEO, limit)
        connection.connect(path)
        connection.settimeout(timeout)
    except OSError:
        connection.close()
        raise
    return connection


def ask(connection: _socket.socket, line: bytes) -> tuple[int, str]:
    """The exit status and the sentence. Raises `OSError` unless a whole answer comes."""
    reply = b""
    try:
        connection.sendall(line)
        while not reply.endswith(b"\n") and len(reply) < 65536 and (chunk := connection.recv(4096)):
            reply += chunk
    finally:
        connection.close()
    if not (reply[:2] in (b"0 ", b"1 ", b"2 ", b"3 ") and reply.endswith(b"\n")):
        raise ConnectionError(0, "the connection ended with no answer")
    return int(reply[:1]), reply[2:-1].decode(errors="replace")
