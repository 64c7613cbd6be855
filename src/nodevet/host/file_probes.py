"""Questions about one file or file system. They run in the probe child, so this imports nothing of ours."""

import os
import stat

_KINDS = {stat.S_IFBLK: "b", stat.S_IFCHR: "c", stat.S_IFDIR: "d", stat.S_IFREG: "f", stat.S_IFIFO: "p"}
_KINDS[stat.S_IFSOCK] = "S"
_BITS = {"g": stat.S_ISGID, "k": stat.S_ISVTX, "u": stat.S_ISUID}
_ACCESS = {"r": os.R_OK, "w": os.W_OK, "x": os.X_OK}


def room(path: str) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
    """Total, used and free: bytes, then inodes."""
    it = os.statvfs(path)
    size = it.f_frsize or it.f_bsize
    space = it.f_blocks * size, (it.f_blocks - it.f_bfree) * size, it.f_bavail * size
    return space, (it.f_files, it.f_files - it.f_ffree, it.f_ffree)


def truths(path: str, letters: str) -> str:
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


def content(path: str, limit: int) -> bytes:
    with open(os.open(path, os.O_RDONLY | os.O_NOCTTY), "rb") as file:
        data = bytearray()
        while len(data) < limit and (chunk := file.read(65536)):
            data += chunk
        return bytes(data)


def status(path: str) -> dict[str, int]:
    """Of a link itself, not of its target."""
    it = os.lstat(path)
    device = {"dev": it.st_dev, "major": os.major(it.st_rdev), "minor": os.minor(it.st_rdev)}
    times = {"mtime": int(it.st_mtime), "ctime": int(it.st_ctime)}
    return {"mode": stat.S_IMODE(it.st_mode), "uid": it.st_uid, "gid": it.st_gid, **device, **times}


def name_of(table: str, number: int) -> str:
    """From the host's `passwd` or `group` file, or else from the name service, which can hang."""
    import grp
    import pwd

    if os.access(table, os.R_OK):
        with open(table, errors="replace") as file:
            for line in file:
                if line.split(":")[2:3] == [str(number)]:
                    return line.partition(":")[0]
    try:
        return grp.getgrgid(number).gr_name if table.endswith("group") else pwd.getpwuid(number).pw_name
    except KeyError:
        return "UNKNOWN"


def make_folder(path: str) -> bool:
    """Whether it was missing, and has been made."""
    try:
        os.makedirs(path, 0o755)
        os.chmod(path, 0o755)  # whatever the umask
    except OSError:
        return False
    return True
