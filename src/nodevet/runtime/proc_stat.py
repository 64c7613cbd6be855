"""Parses `/proc/PID/stat`. It imports nothing, since the probe child uses it, and psutil can't read under a root."""

_KERNEL_THREAD = 0x200000  # PF_KTHREAD


class ProcStat:
    """The fields of one process or thread that we use; see proc_pid_stat(5). Raises `ValueError` if it is cut short."""

    __slots__ = ("_fields", "name", "state")

    def __init__(self, line: bytes) -> None:
        head, _, tail = line.rpartition(b")")  # the name may hold anything, brackets too
        self._fields = tail.split(None, 20)
        if len(self._fields) < 20:
            raise ValueError("not a stat line")
        self.name = head.partition(b"(")[2]
        self.state = self._fields[0]

    @property
    def has_ended(self) -> bool:
        """Whether it is a zombie. A process whose first thread has ended lives on in its other threads."""
        return self.state in (b"Z", b"X") and self._fields[17] in (b"0", b"1")

    @property
    def parent(self) -> int:
        return int(self._fields[1])

    @property
    def session(self) -> int:
        return int(self._fields[3])

    @property
    def is_kernel_thread(self) -> bool:
        return bool(int(self._fields[6]) & _KERNEL_THREAD)

    @property
    def cpu_ticks(self) -> int:
        return int(self._fields[11]) + int(self._fields[12])

    @property
    def start_ticks(self) -> int:
        return int(self._fields[19])
