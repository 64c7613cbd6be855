"""Probes of files, folders and file systems. They run in the probe child."""

import os
import stat

MAX_FILE = 1 << 20
_KINDS = {stat.S_IFBLK: "b", stat.S_IFCHR: "c", stat.S_IFDIR: "d", stat.S_IFREG: "f", stat.S_IFIFO: "p"}
_KINDS[stat.S_IFSOCK] = "S"
_BITS = {"g": stat.S_ISGID, "k": stat.S_ISVTX, "u": stat.S_ISUID}
_ACCESS = {"r": os.R_OK, "w": os.W_OK, "x": os.X_OK}


def read_bytes(path: str, limit: int = MAX_FILE) -> bytes:
    """Reads a file until it has at least `limit` bytes of it."""
    file = os.open(path, os.O_RDONLY | os.O_NOCTTY)
    try:
        data = bytearray()
        while len(data) < limit and (chunk := os.read(file, 65536)):
            data += chunk
        return bytes(data)
    finally:
        os.close(file)


def read_text(path: str) -> str | None:
    """The text of a file, or None if it can't be read."""
    try:
        return read_bytes(path).decode(errors="replace")
    except OSError:
        return None


def read_all(paths: list[str]) -> list[str | None]:
    return [read_text(path) for path in paths]


def list_folder(path: str) -> list[str]:
    return os.listdir(path)


def file_info(path: str) -> tuple[int, int, int, int]:
    """A file's mode, device number, owner and size."""
    info = os.stat(path)
    return info.st_mode, info.st_rdev, info.st_uid, info.st_size


def statfs(path: str) -> tuple[str, int, int, int, int]:
    """A path's real path, and its total and free bytes and inodes. Asking also wakes the automounter."""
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


def room(path: str) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
    """A file system's total, used and free bytes, and the same for its inodes."""
    it = os.statvfs(path)
    size = it.f_frsize or it.f_bsize
    space = it.f_blocks * size, (it.f_blocks - it.f_bfree) * size, it.f_bavail * size
    return space, (it.f_files, it.f_files - it.f_ffree, it.f_ffree)


def shell_tests(path: str, letters: str) -> str:
    """Those of the shell's tests `letters` that hold for `path`."""
    true = "hL" if {"h", "L"} & set(letters) and os.path.islink(path) else ""
    try:
        info = os.stat(path)
    except OSError:
        return true
    facts = {letter: bool(info.st_mode & bit) for letter, bit in _BITS.items()}
    facts |= {
        letter: os.access(path, mode, effective_ids=True) for letter, mode in _ACCESS.items() if letter in letters
    }
    facts |= {"s": info.st_size > 0, "N": info.st_mtime_ns > info.st_atime_ns}
    facts |= {"O": info.st_uid == os.geteuid(), "G": info.st_gid == os.getegid()}
    true += "ae" + _KINDS.get(stat.S_IFMT(info.st_mode), "")
    return true + "".join(letter for letter, holds in facts.items() if holds)


def link_status(path: str) -> dict[str, int]:
    """The mode, owners, device and times of a file, or of a link itself and not its target."""
    it = os.lstat(path)
    device = {"dev": it.st_dev, "major": os.major(it.st_rdev), "minor": os.minor(it.st_rdev)}
    times = {"mtime": int(it.st_mtime), "ctime": int(it.st_ctime)}
    return {"mode": stat.S_IMODE(it.st_mode), "uid": it.st_uid, "gid": it.st_gid, **device, **times}


def make_folder(path: str) -> bool:
    """Makes a folder, and returns whether it was missing and has been made."""
    try:
        os.makedirs(path, 0o755)
        os.chmod(path, 0o755)  # whatever the umask
    except OSError:
        return False
    return True


def find_program(program: str, search: str) -> str | None:
    """The path of a program. A bare name is looked for in the folders of `search`, which is spelled like PATH."""
    for path in [program] if "/" in program else [f"{folder}/{program}" for folder in search.split(":") if folder]:
        if os.path.isfile(path) and (os.access(path, os.X_OK) or "/" in program):
            return path
    return None


def find_untrusted(paths: list[str]) -> str | None:
    """Why root must not run one of these files, if it must not."""
    from nodevet.config.trust import find_trust_problem  # few nodes need it

    return next((why for path in paths if os.path.isfile(path) and (why := find_trust_problem(path))), None)


def folders(parent: str, names: tuple[str, ...], physical: bool) -> dict[str, tuple[str, dict[str, str]]]:
    """Each folder that `parent` matches, with its real path and the text of those of `names` that can be read."""
    found = {}
    for folder in _expand(parent):
        if physical and _is_virtual(folder):
            continue
        texts = {}
        for name in names:
            for path in _expand(f"{folder}/{name}") if "*" in name else [f"{folder}/{name}"]:
                if (text := read_text(path)) is not None:
                    texts[path[len(folder) + 1 :]] = text.strip()
        found[folder] = os.path.realpath(folder), texts
    return found


def _is_virtual(folder: str) -> bool:
    """Whether a device is made by software, or is a virtual function or subfunction of a real one."""
    if os.path.islink(folder) and "/virtual/" in os.readlink(folder):
        return True
    return any(os.access(f"{folder}/{name}", os.F_OK) for name in ("physfn", "device/physfn", "device/sfnum"))


def _expand(pattern: str) -> list[str]:
    """The paths that a pattern with `*` matches. `glob` would import `re`, which is large."""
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
