"""Probes of sockets. They run in the probe child, as a busy node has many, and a process's open files can block."""

import _socket
import os
import sys

_STATES = "- ESTABLISHED SYN_SENT SYN_RECV FIN_WAIT1 FIN_WAIT2 TIME_WAIT CLOSE CLOSE_WAIT LAST_ACK LISTEN CLOSING"
_UNIX_TYPES = {1: "STREAM", 2: "DGRAM", 5: "SEQPACKET"}
_UNIX_STATES = {2: "CONNECTING", 3: "CONNECTED", 4: "DISCONNECTING"}
Row = tuple[str, str, str, str, str, int, int]


def table(proc: str, protocol: str) -> list[Row]:
    """Each socket's protocol, local and remote address, state, type, owner or -1, and inode, as netstat spells them."""
    try:
        with open(f"{proc}/net/{protocol}", errors="replace", newline="\n") as file:
            lines = file.readlines()[1:]
    except FileNotFoundError:
        if not os.path.exists(f"{proc}/net/tcp"):
            raise
        return []  # this kernel lacks the protocol
    rows = []
    for line in lines:
        try:
            rows.append(_unix(line) if protocol == "unix" else _internet(protocol, line))
        except (ValueError, IndexError):  # the rest of a socket's name that holds a newline
            continue
    return rows


def holders(proc: str, inodes: set[int]) -> dict[int, list[int]]:
    """The processes that have each of these sockets open."""
    wanted = {f"socket:[{inode}]": inode for inode in inodes}
    found: dict[int, list[int]] = {}
    for pid in filter(str.isdigit, os.listdir(proc)):
        try:
            names = os.listdir(f"{proc}/{pid}/fd")
        except OSError:
            continue
        for name in names:
            try:
                if inode := wanted.get(os.readlink(f"{proc}/{pid}/fd/{name}")):
                    found.setdefault(inode, []).append(int(pid))
            except OSError:
                continue
    return found


def find_connect_problem(host: bytes, port: int, seconds: float) -> str | None:
    """Why no address of `host` takes a connection, if none does."""
    try:
        addresses = _socket.getaddrinfo(host, port, 0, _socket.SOCK_STREAM)
    except _socket.gaierror as error:
        return f"cannot resolve the name: {error.strerror}"
    why = None
    for family, kind, protocol, _, address in addresses:
        try:
            connection = _socket.socket(family, kind, protocol)
        except OSError:  # our own trouble, unless it is only this family that is missing
            if not why and address == addresses[-1][-1]:
                raise
            continue
        try:
            connection.settimeout(seconds / len(addresses))
            connection.connect(address)
            return None
        except OSError as error:
            why = error.strerror or "timed out"
        finally:
            connection.close()
    return why


def _internet(protocol: str, line: str) -> Row:
    fields = line.split()
    number = int(fields[3], 16)
    state = _STATES.split()[number] if protocol.startswith("tcp") or number == 1 else ""
    return protocol, _address(fields[1]), _address(fields[2]), state, "", int(fields[7]), int(fields[9])


def _unix(line: str) -> Row:
    _, _, _, flags, kind, state, inode, *path = line.rstrip("\n").split(None, 7)
    spelled = "LISTENING" if int(flags, 16) & 0x10000 else _UNIX_STATES.get(int(state, 16), "")
    return "unix", "".join(path), "", spelled, _UNIX_TYPES.get(int(kind, 16), "UNKNOWN"), -1, int(inode)


def _address(text: str) -> str:
    digits, port = text.split(":")
    packed = b"".join(int(digits[at : at + 8], 16).to_bytes(4, sys.byteorder) for at in range(0, len(digits), 8))
    name = _socket.inet_ntop(_socket.AF_INET if len(packed) == 4 else _socket.AF_INET6, packed)
    return f"{name}:{int(port, 16) or '*'}"
