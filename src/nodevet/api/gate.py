"""The gate protocol and its one client: a line each way on the agent's socket, with next to nothing imported.

A request is `NODEVET/1`, a verb, and words such as `fresh` or `gpus=0,1`. The reply is an exit status, a space and a
sentence. docs/reference/api.md lists the verbs.
"""

import _socket
import posix

GREETING = b"NODEVET/1 "
SYSTEM_SOCKET = "/run/nodevet/agent.sock"
LOCK_SUFFIX = ".lock"  # of the file beside a socket that its service locks
NODE_AT_FAULT = 75
QUICK_TIMEOUT = 10.0
FRESH_TIMEOUT = 300.0
REFUSED = 1
NO_ANSWER = 3
MAX_REPLY = 65536


class Reply:
    """An exit status and a sentence. If `answered` is false, the other side hung or died, and the sentence says so."""

    def __init__(self, status: int, sentence: str, *, answered: bool = True, socket: str = "") -> None:
        self.status = status
        self.sentence = sentence
        self.answered = answered
        self.socket = socket


class GateConnection:
    """A connection that speaks the gate protocol. Raises `OSError` if nobody listens."""

    def __init__(self, path: str, timeout: float | None) -> None:
        self._path = path
        self._socket = connect(path, timeout)

    def send(self, words: list[str]) -> None:
        """Sends a request, in which no word can become two or end the line. Raises `OSError`."""
        line = " ".join("".join(word.split()) for word in words if word)
        self._socket.sendall(GREETING + line.encode(errors="replace") + b"\n")

    def ask(self, words: list[str]) -> Reply:
        line, why = b"", "the connection ended"
        try:
            self.send(words)
            while not line.endswith(b"\n") and len(line) < MAX_REPLY and (chunk := self._socket.recv(4096)):
                line += chunk
        except OSError as error:
            why = error.strerror or str(error)
        status, _, sentence = line.partition(b" ")
        if status.isdigit() and len(status) < 3 and line.endswith(b"\n"):
            return Reply(int(status), sentence[:-1].decode(errors="replace"), socket=self._path)
        return Reply(NO_ANSWER, f"no answer from the agent at {self._path}: {why}", answered=False, socket=self._path)

    def close(self) -> None:
        self._socket.close()


def fresh_timeout(groups: str) -> float:
    """How long to wait for a fresh run. Deep checks can take hours, and each has a deadline of its own."""
    return 86400.0 if "deep" in groups.lower().split(",") else FRESH_TIMEOUT


def user_folder() -> str:
    """The folder of this user's own agent. It is in /tmp, since a Slurm step has no usable XDG_RUNTIME_DIR."""
    return f"/tmp/nodevet-{posix.geteuid()}"


def is_private(folder: str) -> bool:
    """Whether the folder is this user's alone. Anyone can make one in /tmp, and could answer in our agent's place."""
    try:
        info = posix.lstat(folder)
    except OSError:
        return False
    return info.st_uid == posix.geteuid() and info.st_mode & 0o170077 == 0o040000


def default_sockets() -> list[str]:
    """The sockets of the user's agent and the system's, in the order in which they are tried."""
    if posix.geteuid() and is_private(user_folder()):
        return [user_folder() + "/agent.sock", SYSTEM_SOCKET]
    return [SYSTEM_SOCKET]


def socket_path(endpoint: str) -> str:
    """The path that an endpoint names, or "" if it is `HOST:PORT`."""
    if endpoint[:5].lower() == "unix:":
        return endpoint[5:].removeprefix("//")
    return endpoint if "/" in endpoint or ":" not in endpoint else ""


def this_node() -> str:
    """The name that Slurm gives this node in a job or a hook, else the short host name."""
    return posix.environ.get(b"SLURMD_NODENAME", b"").decode(errors="replace") or posix.uname()[1].partition(".")[0]


def for_this_node(text: str) -> str:
    """The text with this node's name for `%n`, as in slurm.conf."""
    return text.replace("%n", this_node()) if "%n" in text else text


def sockets(endpoints: list[str]) -> list[str]:
    """Where to ask, given the `--endpoint` options."""
    return [socket_path(for_this_node(endpoints[-1]))] if endpoints else default_sockets()


def connect(path: str, timeout: float | None) -> _socket.socket:
    """Connects to a Unix socket, or raises `OSError`."""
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


def ask_first(paths: list[str], words: list[str], timeout: float | None = QUICK_TIMEOUT) -> Reply | None:
    """The reply of the first agent that listens, or None if none does."""
    for path in paths:
        try:
            connection = GateConnection(path, timeout)
        except OSError:
            continue
        try:
            return connection.ask(words)
        finally:
            connection.close()
    return None


def parse_request(line: bytes) -> tuple[str, dict[str, str]]:
    """The verb and the options of a request. A line that is not of this protocol has an empty verb."""
    greeting, verb, *words = [*line.decode(errors="replace").split(), "", ""]
    options = {key: value for key, _, value in (word.partition("=") for word in words if word)}
    return verb if greeting == GREETING.decode().strip() else "", options
