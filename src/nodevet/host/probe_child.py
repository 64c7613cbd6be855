"""The probe child: does for the agent whatever can hang. It runs by path, with no site packages, to stay small.

A request is `(number, whether it gets a thread, function name, arguments)`; `module.function` names one in a file
beside this, which must import nothing of ours. Calls about different subjects may run at the same time. The child says
`(number, thread id)` as it begins, and then `(number, (errno, result or error text, file name))`. Each message is
marshalled, and four bytes of length go before it.
"""

import _thread
import marshal
import os
import sys

MAX_FILE = 1 << 20
KERNEL_THREAD = 0x200000  # PF_KTHREAD
ECHILD = 10
_importing = _thread.allocate_lock()
_writing = _thread.allocate_lock()


def statfs(path: str) -> tuple[str, int, int, int, int]:
    """The real path, then total and free bytes and inodes. Asking also wakes the automounter."""
    space = os.statvfs(path)
    os.stat(path)  # some file systems answer statfs from a cache while their root is stale
    size = space.f_frsize
    return os.path.realpath(path), space.f_blocks * size, space.f_bavail * size, space.f_files, space.f_favail


def write(folder: str) -> None:
    """Writes a small file through to the disk or server, and removes it."""
    path = f"{folder}/.nodevet-{os.urandom(8).hex()}"
    file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        os.write(file, b"nodevet\n")
        os.fsync(file)
    finally:
        os.unlink(path)
        os.close(file)


def stat(path: str) -> tuple[int, int, int]:
    """Mode, owner and size."""
    info = os.stat(path)
    return info.st_mode, info.st_uid, info.st_size


def kind_of(path: str) -> tuple[int, int]:
    """Mode and device number."""
    info = os.stat(path)
    return info.st_mode, info.st_rdev


def folders(parent: str, names: tuple[str, ...], physical: bool) -> dict[str, tuple[str, dict[str, str]]]:
    """For each folder that `parent` matches: its real path, and the text of those of `names` that can be read."""
    found = {}
    for folder in _expand(parent):
        if physical and _is_virtual(folder):
            continue
        texts = {}
        for name in names:
            for path in _expand(f"{folder}/{name}") if "*" in name else [f"{folder}/{name}"]:
                try:
                    texts[path[len(folder) + 1 :]] = read(path).strip()
                except OSError:
                    continue
        found[folder] = os.path.realpath(folder), texts
    return found


def processes(proc: str, pids: list[int] | None) -> list[tuple[int, str, str]]:
    """Id, name and state of each process, or of `pids`. Unlike `cmdline`, `stat` doesn't wait for its memory."""
    entries = _ids(proc) if pids is None else map(str, pids)
    return [(int(pid), task[0], task[1][0]) for pid in entries if (task := _task(f"{proc}/{pid}"))]


def blocked(proc: str, threads: bool) -> tuple[int, list[tuple[int, str, int, str, str]]]:
    """How many processes there are; then id, name, start time, `status` and `wchan` of users' tasks in D state."""
    pids, rows = _ids(proc), []
    for pid in pids:
        leader = _task(f"{proc}/{pid}")
        if not leader or int(leader[1][6]) & KERNEL_THREAD:
            continue
        tasks = {pid: leader}
        # A killed process whose threads can't end shows as a zombie.
        if leader[1][17] != "1" and (threads or leader[1][0] == "Z"):
            try:
                tasks |= {
                    tid: task for tid in _ids(f"{proc}/{pid}/task") if (task := _task(f"{proc}/{pid}/task/{tid}"))
                }
            except OSError:
                continue
        for tid, (name, fields) in tasks.items():
            if fields[0] == "D":
                folder = f"{proc}/{pid}" if tid == pid else f"{proc}/{pid}/task/{tid}"
                status, wchan = read_all([f"{folder}/status", f"{folder}/wchan"])
                rows.append((int(tid), name, int(fields[19]), status or "", wchan or ""))
    return len(pids), rows


def user_id(passwd: str, name: str) -> int | None:
    """From the host's own file, or else from the name service, which can hang."""
    for line in (read_all([passwd])[0] or "").splitlines():
        fields = line.split(":")
        if fields[0] == name and len(fields) > 2 and fields[2].isdecimal():
            return int(fields[2])
    import pwd

    try:
        return pwd.getpwnam(name).pw_uid
    except KeyError:
        return None


def clock_error() -> int:
    """The kernel's bound on the error of the clock, in microseconds."""
    import ctypes

    timex = (ctypes.c_long * 64)()  # modes, offset, freq, maxerror, ...; with no mode set, nothing is changed
    if ctypes.CDLL(None, use_errno=True).adjtimex(timex) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), "adjtimex")
    return int(timex[3])


def connect(host: bytes, port: int, seconds: float) -> str:
    """Why no address of `host` takes a connection, or ""."""
    import _socket

    try:
        addresses = _socket.getaddrinfo(host, port, 0, _socket.SOCK_STREAM)
    except _socket.gaierror as error:
        return f"cannot resolve the name: {error.strerror}"
    why = ""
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
            return ""
        except OSError as error:
            why = error.strerror or "timed out"
        finally:
            connection.close()
    return why


def read(path: str) -> str:
    file = os.open(path, os.O_RDONLY)
    try:
        data = b""
        while len(data) < MAX_FILE and (chunk := os.read(file, 65536)):
            data += chunk
        return data.decode(errors="replace")
    finally:
        os.close(file)


def read_all(paths: list[str]) -> list[str | None]:
    texts: list[str | None] = []
    for path in paths:
        try:
            texts.append(read(path))
        except OSError:
            texts.append(None)
    return texts


def distrust(paths: list[str]) -> str:
    """Why root must not run one of these files, or ""."""
    check = _sibling("config", "trust").find_trust_problem
    return next((why for path in paths if os.path.isfile(path) and (why := check(path))), "")


def which(program: str, search: str) -> str:
    """Where a program is."""
    for path in [program] if "/" in program else [f"{folder}/{program}" for folder in search.split(":") if folder]:
        if os.path.isfile(path) and (os.access(path, os.X_OK) or "/" in program):
            return path
    raise FileNotFoundError(2, "no such program", program)


def _ids(folder: str) -> list[str]:
    return [entry for entry in os.listdir(folder) if entry.isdigit()]


def _task(folder: str) -> tuple[str, list[str]] | None:
    """Its name, and the fields of `stat` from the state on. None if it has just ended."""
    try:
        head, _, tail = read(f"{folder}/stat").rpartition(")")
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None
    fields = tail.split(None, 20)
    return (head.partition("(")[2], fields) if len(fields) >= 20 else None


def _is_virtual(folder: str) -> bool:
    """Made by software, or a virtual function or subfunction of a real device."""
    if os.path.islink(folder) and "/virtual/" in os.readlink(folder):
        return True
    return any(os.access(f"{folder}/{name}", os.F_OK) for name in ("physfn", "device/physfn", "device/sfnum"))


def _expand(pattern: str) -> list[str]:
    """Like `glob`, for one `*` in a name, without importing `re`."""
    before, star, after = pattern.partition("*")
    if not star:
        return [pattern] if os.path.lexists(pattern) else []
    folder, _, prefix = before.rpartition("/")
    suffix, slash, rest = after.partition("/")
    try:
        names = sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []
    matches = [f"{folder}/{name}" for name in names if name.startswith(prefix) and name.endswith(suffix)]
    return [path for match in matches for path in _expand(f"{match}/{rest}")] if slash else matches


def _sibling(package: str, name: str):  # type: ignore[no-untyped-def]  # typing is too heavy to import
    """A module of ours that imports nothing of ours."""
    with _importing:
        sys.path.append(os.path.join(os.path.dirname(os.path.dirname(__file__)), package))
        try:
            return __import__(name)
        finally:
            sys.path.pop()


def _tell(number: int, news: object) -> None:
    data = marshal.dumps((number, news))  # type: ignore[arg-type]
    with _writing:
        sys.stdout.buffer.write(len(data).to_bytes(4) + data)
        sys.stdout.buffer.flush()


def _answer(number: int, name: str, arguments: tuple[object, ...]) -> None:
    _tell(number, _thread.get_native_id())
    module, _, name = name.rpartition(".")
    try:
        function = getattr(_sibling("host", module), name) if module else globals()[name]
        _tell(number, (0, function(*arguments), None))
    except OSError as error:
        _tell(number, (error.errno or 5, error.strerror, error.filename))
    except Exception as error:  # with no reply, the subject would be called hung
        _tell(number, (ECHILD, f"the probe {name} crashed: {type(error).__name__}", None))


def _answer_or_exit(number: int, name: str, arguments: tuple[object, ...]) -> None:
    try:
        _answer(number, name, arguments)
    except BaseException:
        os._exit(1)


def serve() -> None:
    _thread.stack_size(1 << 20)
    while size := sys.stdin.buffer.read(4):
        data = sys.stdin.buffer.read(int.from_bytes(size))  # `marshal.load` would read item by item
        number, threaded, name, arguments = marshal.loads(data)
        if threaded:
            try:
                _thread.start_new_thread(_answer_or_exit, (number, name, arguments))
                continue
            except RuntimeError:  # no thread can be started, so the calls after this one wait
                pass
        _answer(number, name, arguments)


# An agent from before an upgrade would wait for ever for an answer, and call a good mount hung.
if __name__ == "__main__" and sys.argv[1:] == ["2"]:
    serve()
