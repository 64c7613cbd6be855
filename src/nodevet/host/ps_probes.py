"""Probes of the process table, a column at a time, as a node can have thousands. They run in the probe child."""

import _thread
import fcntl
import os
import resource
import time

from nodevet.host.process_probes import list_ids
from nodevet.runtime.proc_stat import ProcStat

MAX_TITLE = 1024
STALL = 0.05  # seconds without progress before more readers start
GIVE_UP_AFTER = 0.5  # seconds without progress before the unread are left unread
MAX_READERS = 1024
MAX_KEPT = 8192  # open files
_TICKS = os.sysconf("SC_CLK_TCK")
_PAGE = os.sysconf("SC_PAGE_SIZE") // 1024
_PRINTABLE = bytes(32 if byte in b"\0\t\n" else 63 if byte < 32 or byte == 127 else byte for byte in range(256))
_reading: set[int] = set()  # outlives a call, so that no second reader waits for the same process
_kept: dict[int, int] = {}  # open `cmdline` files, by process id; a thread takes one out to use it


def listing(proc: str) -> tuple[list[int], float]:
    """The ids of all processes, and a time before which they all started."""
    pids = sorted(list_ids(proc))
    for ended in set(_kept).difference(pids):
        if (file := _kept.pop(ended, None)) is not None:
            os.close(file)
    return pids, time.clock_gettime(time.CLOCK_BOOTTIME)


def titles(proc: str, pids: list[int]) -> tuple[dict[int, str], list[int]]:
    """Command lines as `ps` shows them, without zombies; and those that gave none in time and go by their names."""
    lines, found, stuck = _command_lines(proc, pids), {}, []
    spelled: dict[bytes, str] = {}  # equal titles are one object, and so are sent once
    for pid in pids:
        if line := lines.get(pid):
            if (title := spelled.get(line)) is None:
                title = spelled[line] = _text(line)
            found[pid] = title
        elif row := stat(proc, pid):
            found[pid] = f"[{_text(row.name)}]" if line is not None or row.is_kernel_thread else _text(row.name)
            if line is None:
                stuck.append(pid)
    return found, stuck


def owners(proc: str, pids: list[int]) -> dict[int, int]:
    """The effective user ids. Unlike its files, a process's folder keeps that owner even if it may not dump core."""
    found = {}
    for pid in pids:
        try:
            found[pid] = os.stat(f"{proc}/{pid}").st_uid
        except OSError:
            continue
    return found


def sizes(proc: str, pids: list[int], first_uid: int) -> dict[int, tuple[int, int]]:
    """Virtual and resident kB. The kernel writes `statm` much faster than `stat`, and an owner faster still."""
    if first_uid:
        pids = [pid for pid, uid in owners(proc, pids).items() if uid >= first_uid]
    found = {}
    for pid in pids:
        if len(fields := _read(f"{proc}/{pid}/statm").split(None, 2)) == 3:
            found[pid] = int(fields[0]) * _PAGE, int(fields[1]) * _PAGE
    return found


def stats(proc: str, pids: list[int]) -> dict[int, tuple[str, int, float, float, bool]]:
    """Each process's name, parent, CPU seconds and start, and whether it is a kernel thread."""
    return {
        pid: (_text(row.name), row.parent, row.cpu_ticks / _TICKS, row.start_ticks / _TICKS, row.is_kernel_thread)
        for pid in pids
        if (row := stat(proc, pid))
    }


def stat(proc: str, pid: int) -> ProcStat | None:
    """A process's `stat`, or None if it has ended."""
    try:
        row = ProcStat(_read(f"{proc}/{pid}/stat"))
    except ValueError:
        return None
    return None if row.has_ended else row


def ancestry(pid: int) -> list[int]:
    """The process and its ancestors, in our own namespace."""
    line: list[int] = []
    while pid and pid not in line:
        line.append(pid)
        pid = row.parent if (row := stat("/proc", pid)) else 0
    return line


def act(proc: str, pid: int, listed: float, niceness: int | None) -> str | None:
    """Kills a process that was there at `listed`, or else renices it. Returns the reason if it does not."""
    import signal

    if os.path.basename(os.path.realpath(f"{proc}/self")) != str(os.getpid()):
        return "it is in another PID namespace"
    try:
        # The open folder stands for this very process, whoever gets its id later.
        handle = os.open(f"/proc/{pid}", os.O_RDONLY | os.O_DIRECTORY)
    except OSError:
        return "it has ended"
    try:
        if not (row := stat("/proc", pid)) or row.start_ticks / _TICKS > listed:
            return "it has ended"
        if pid == 1 or row.is_kernel_thread:
            return "the system needs it"
        if pid in ancestry(os.getppid()) or os.getppid() in ancestry(pid):
            return "this check depends on it"
        if niceness is not None:
            os.setpriority(os.PRIO_PROCESS, pid, niceness)
            return None
        try:
            signal.pidfd_send_signal(handle, signal.SIGKILL)
        except ProcessLookupError:
            raise
        except (AttributeError, OSError):  # before Linux 5.1
            os.kill(pid, signal.SIGKILL)
    except OSError as error:
        return str(error.strerror)
    finally:
        os.close(handle)
    return None


def _command_lines(proc: str, pids: list[int]) -> dict[int, bytes]:
    """Reads command lines in threads. A read waits for its process's memory lock, which a hung mount can hold."""
    wanted = [pid for pid in pids if pid not in _reading]
    room = _make_room() if os.path.ismount(proc) and os.path.islink(f"{proc}/self") else 0  # a copy's files go stale
    lines: dict[int, bytes] = {}
    queue, done, last = iter(wanted), _thread.allocate_lock(), _thread.allocate_lock()

    def work() -> None:
        for pid in queue:
            _reading.add(pid)
            lines[pid] = _command_line(proc, pid, room) if room else _read(f"{proc}/{pid}/cmdline")
            _reading.discard(pid)
        if len(lines) == len(wanted) and last.acquire(False):
            done.release()

    done.acquire()
    readers, seen, stalls = 0, 0, 0
    while len(lines) < len(wanted) and stalls * STALL < GIVE_UP_AFTER:
        if not readers or (stalls and queue.__length_hint__()):  # type: ignore[attr-defined]
            for _ in range(min(readers or 1, MAX_READERS - len(_reading))):
                try:
                    _thread.start_new_thread(work, ())
                except RuntimeError:  # no more tasks may start
                    if not readers:
                        work()
                readers += 1
        done.acquire(timeout=STALL)
        seen, stalls = len(lines), stalls + 1 if len(lines) == seen else 0
    return lines.copy()


def _command_line(proc: str, pid: int, room: int) -> bytes:
    """Reads one command line, and keeps its file open, as opening costs more than reading.

    That caches nothing. The kernel makes the text at each read, so an `exec` or a new title shows at once; and once the
    process has ended, the read fails, even if another has its id.
    """
    kept = _kept.pop(pid, None)
    try:
        file = os.open(f"{proc}/{pid}/cmdline", os.O_RDONLY) if kept is None else kept
    except OSError:
        return b""
    try:
        line = os.pread(file, MAX_TITLE, 0)
    except OSError:
        os.close(file)
        return b"" if kept is None else _command_line(proc, pid, room)
    if len(_kept) >= room or _kept.setdefault(pid, file) != file:
        os.close(file)
    return line


def _make_room() -> int:
    """Raises the limit on open files. Returns how many may stay open beside those of stuck readers and probes."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    spare = 2 * MAX_READERS
    limit = min(hard, MAX_KEPT + spare)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, limit), hard))
        # The table of descriptors grows now: with threads about, each growth would stall a reader.
        os.close(fcntl.fcntl(0, fcntl.F_DUPFD, limit - 1))
    except (OSError, ValueError):
        return 0
    return max(0, limit - spare)


def _read(path: str) -> bytes:
    """Reads a small file in three system calls. The result is empty if the process has ended, or is hidden."""
    try:
        file = os.open(path, os.O_RDONLY)
    except OSError:
        return b""
    try:
        return os.read(file, MAX_TITLE)
    except OSError:
        return b""
    finally:
        os.close(file)


def _text(data: bytes) -> str:
    text = b" ".join(data.translate(_PRINTABLE).split()).decode(errors="replace")
    return text if text.isprintable() else "".join(char if char.isprintable() else "?" for char in text)
