"""The probe child: does for the agent whatever can hang. It runs by path, with no site packages, to stay small.

A request is a marshalled `(function name, arguments)`. A reply is four bytes of length, then a marshalled
`(errno, result or error text, file name)`.
"""

import marshal
import os
import sys

MAX_FILE = 1 << 20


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


def folders(parent: str, names: tuple[str, ...]) -> dict[str, tuple[str, dict[str, str]]]:
    """For each folder that `parent` matches: its real path, and the text of those of `names` that can be read."""
    found = {}
    for folder in _expand(parent):
        texts = {}
        for name in names:
            for path in _expand(f"{folder}/{name}"):
                try:
                    texts[path[len(folder) + 1 :]] = read(path).strip()
                except OSError:
                    continue
        found[folder] = os.path.realpath(folder), texts
    return found


def processes(proc: str) -> list[tuple[int, str, str, int]]:
    """Id, name, state and start time of each process. Unlike `cmdline`, `stat` doesn't wait for its memory."""
    rows = []
    for entry in os.listdir(proc):
        if entry.isdigit():
            try:
                head, _, tail = read(f"{proc}/{entry}/stat").rpartition(")")
                fields = tail.split(None, 20)
                rows.append((int(entry), head.partition("(")[2], fields[0], int(fields[19])))
            except (OSError, IndexError, ValueError):
                continue  # it has just ended
    return rows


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
    if "trust" not in sys.modules:
        sys.path.append(os.path.join(os.path.dirname(os.path.dirname(__file__)), "config"))
    check = __import__("trust").distrust
    return next((why for path in paths if os.path.isfile(path) and (why := check(path))), "")


def which(program: str, search: str) -> str:
    """Where a program is."""
    for path in [program] if "/" in program else [f"{folder}/{program}" for folder in search.split(":") if folder]:
        if os.path.isfile(path) and (os.access(path, os.X_OK) or "/" in program):
            return path
    raise FileNotFoundError(2, "no such program", program)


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


def serve() -> None:
    while True:
        try:
            name, arguments = marshal.load(sys.stdin.buffer)
        except EOFError:
            return
        try:
            reply = marshal.dumps((0, globals()[name](*arguments), None))
        except OSError as error:
            reply = marshal.dumps((error.errno or 5, error.strerror, error.filename))
        sys.stdout.buffer.write(len(reply).to_bytes(4) + reply)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    serve()
