"""The job gates' way in: one line each way on the agent's socket, with next to nothing imported.

A request is `NODEVET/1`, a verb, and words such as `fresh` or `gpus=0,1`. The reply is an exit status, a space and a
sentence. docs/api.md lists the verbs.
"""

import _socket
import posix

GREETING = b"NODEVET/1 "
SYSTEM_SOCKET = "/run/nodevet/agent.sock"
NODE_AT_FAULT = 75
QUICK_TIMEOUT = 10.0
FRESH_TIMEOUT = 300.0
NO_ANSWER = "no answer from the agent at "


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


def sockets(endpoints: list[str]) -> list[str]:
    """Where to ask, given the `--endpoint` options."""
    return [socket_path(endpoints[-1])] if endpoints else default_sockets()


def connect(path: str, timeout: float | None) -> _socket.socket:
    """Raises `OSError`."""
    connection = _socket.socket(_socket.AF_UNIX)
    try:
        # Python's own timeout would fail at once on a full backlog; the kernel's waits for room.
        limit = int(min((timeout or QUICK_TIMEOUT) + 1, QUICK_TIMEOUT)).to_bytes(8, "little") + bytes(8)
        connection.setsockopt(_socket.SOL_SOCKET, _socket.SO_SNDTIMEO, limit)
        connection.connect(path)
        connection.settimeout(timeout)
    except OSError:
        connection.close()
        raise
    return connection


def request(words: list[str]) -> bytes:
    """No word can become two, or end the line."""
    return GREETING + " ".join("".join(word.split()) for word in words if word).encode(errors="replace") + b"\n"


def ask_first(paths: list[str], words: list[str], timeout: float | None = QUICK_TIMEOUT) -> tuple[int, str] | None:
    """The status and sentence of the first agent that listens; None if none does. No answer is status 3."""
    line = request(words)
    for path in paths:
        try:
            connection = connect(path, timeout)
        except OSError:
            continue
        reply, why = b"", "the connection ended"
        try:
            connection.sendall(line)
            while not reply.endswith(b"\n") and len(reply) < 65536 and (chunk := connection.recv(4096)):
                reply += chunk
        except OSError as error:
            why = error.strerror or str(error)
        finally:
            connection.close()
        status, _, sentence = reply.partition(b" ")
        if status.isdigit() and len(status) < 3 and reply.endswith(b"\n"):
            return int(status), sentence[:-1].decode(errors="replace")
        return 3, f"{NO_ANSWER}{path}: {why}"
    return None


def spoken(answer: tuple[int, str] | None) -> tuple[int, str] | None:
    """The answer, unless it only says that there was none."""
    return None if answer and answer[1].startswith(NO_ANSWER) else answer
