"""Runs a job's command as if we were not there: the same streams, terminal, process group and signals."""

import _socket
import fcntl
import posix
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
else:
    import _signal as signal  # `signal` itself brings in `enum`, which costs a third of Python's start

_ENDING = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
_PASSED_ON = {*_ENDING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGURG, signal.SIGWINCH, signal.SIGXCPU}
_FROM_KERNEL = 0x80  # a terminal's signals reach the whole group, and so the command, without our help
_THIS_THREADS = 0x20000000  # __WNOTHREAD
OWN_75 = 76


class JobProcess:
    """A job's command, which starts at once. Make it in the main thread, and let no other thread take signals."""

    def __init__(self, argv: list[str]) -> None:
        self.interrupted = False  # somebody told us to end, so a failure says nothing about the node
        self.pid = 0
        self._status = 0
        self._ending = [number for number in _ENDING if signal.getsignal(number) != signal.SIG_IGN]  # as under nohup
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it was ignored, there would be no status to wait for
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*_PASSED_ON, signal.SIGCHLD})
        try:
            try:
                self._spawn(argv)
            except OSError as error:
                if error.errno != 8:  # ENOEXEC: a script with no #! line
                    raise
                self._spawn(["/bin/sh", "-c", '"$@"', "sh", *argv])
        except (OSError, ValueError) as error:
            sys.stderr.write(f"nodevet: cannot run {argv[0]!r}: {getattr(error, 'strerror', error)}\n")
            self._status = 127 if isinstance(error, FileNotFoundError) else 126

    def _spawn(self, argv: list[str]) -> None:
        python_ignores = signal.SIGPIPE, signal.SIGXFSZ
        self.pid = posix.posix_spawnp(argv[0], argv, _environment(), setsigmask=self._mask, setsigdef=python_ignores)
        # SIGKILL can't be passed on. But when we die, one end of this pair closes before the other, and the kernel
        # sends the survivor's signal.
        for end in _socket.socketpair():
            fcntl.fcntl(end, fcntl.F_SETOWN, self.pid)
            fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(end, fcntl.F_SETFL, posix.O_ASYNC)
            end.detach()

    def wait(self) -> int:
        """Passes signals on until it ends. Returns its status as a shell does: 128 plus the number, for a signal."""
        while self.pid:
            info = signal.sigwaitinfo({*_PASSED_ON, signal.SIGCHLD})
            if info.si_signo != signal.SIGCHLD:
                self.interrupted |= info.si_signo in self._ending
                # But a hang-up reaches only the leader of the session.
                if info.si_code != _FROM_KERNEL or (
                    info.si_signo == signal.SIGHUP and posix.getsid(0) == posix.getpid()
                ):
                    posix.kill(self.pid, info.si_signo)
            else:
                self._reap()
        while late := signal.sigtimedwait(_PASSED_ON, 0):
            self.interrupted |= late.si_signo in self._ending
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        # The warnings that schedulers send to a job must not end us while we ask who is to blame.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {*_ENDING, signal.SIGCHLD})
        return self._status

    def _reap(self) -> None:
        """Reaps the command and adopted orphans, but not a script that another thread is waiting for."""
        while self.pid and (ended := posix.waitpid(-1, posix.WNOHANG | _THIS_THREADS))[0]:
            if ended[0] == self.pid:
                code = posix.waitstatus_to_exitcode(ended[1])
                self.pid, self._status = 0, code if code >= 0 else 128 - code


def _environment() -> dict[bytes, bytes]:
    """The environment as we were given it: in the C locale, Python adds LC_CTYPE."""
    environment = dict(posix.environ)
    if environment.get(b"LC_CTYPE") == b"C.UTF-8":
        try:
            with open("/proc/self/environ", "rb") as file:
                given = [entry[9:] for entry in file.read().split(b"\0") if entry.startswith(b"LC_CTYPE=")]
        except OSError:
            return environment
        del environment[b"LC_CTYPE"]
        if given:
            environment[b"LC_CTYPE"] = given[0]
    return environment
