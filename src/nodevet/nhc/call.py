"""What a built-in check is given, how it answers, and which part of its answer any user of the node may read."""

import os
import re
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from typing import Self

from nodevet.errors import BadInput
from nodevet.host import Host
from nodevet.host.commands import Completed
from nodevet.model import Subject
from nodevet.nhc.flags import parse_flags
from nodevet.runtime.threads import start_thread

TIMED_OUT = 142  # NHC's status for that
PATH = "/sbin:/usr/sbin:/bin:/usr/bin"
# What a shell prints when it gives up starting a process.
NO_FORK = re.compile(r"^\S+: (?:(?:line )?\d+: )?(?:fork: (?!retry)|Cannot fork)", re.MULTILINE)
# The messages of these checks hold only what the node has, limits, and the names of paths, devices and hosts.
_PUBLIC_CHECKS = (
    "check_hw_",
    "check_fs_",
    "check_file_test",
    "check_file_stat",
    "check_ps_loadavg",
    "check_ps_kswapd",
    "check_net_ping",
)
Value = str | Sequence[str] | Mapping[int, str]


class Variables:
    """The shell's variables, which are kept here whether or not a shell has been started."""

    def __init__(self, environment: Mapping[str, str] = {}) -> None:
        self.values = dict(environment)
        self.exported = set(environment)
        self.unsent: dict[str, Value] = {}  # not yet set in the shell

    def get(self, name: str, default: str = "") -> str:
        """The value, or the default if it is unset or empty, like `${name:-default}`."""
        return self.values.get(name) or default

    def is_on(self, name: str) -> bool:
        return self.get(name, "0") != "0"

    def set(self, values: Mapping[str, Value], export: bool = False) -> None:
        """Sets variables. A sequence is an array and a mapping a sparse one; only the shell sees those."""
        self.values |= {name: value for name, value in values.items() if isinstance(value, str)}
        self.unsent |= values
        if export:
            self.exported.update(values)

    @property
    def environment(self) -> dict[str, str]:
        return {name: self.values[name] for name in self.exported if name in self.values}


class Message(str):
    """NHC's full text. `public` says the same with no command, match string, variable or user's process in it."""

    public: str

    def __new__(cls, text: str, public: str | None = None) -> Self:
        message = super().__new__(cls, text)
        message.public = text if public is None else public
        return message

    def __add__(self, more: str) -> "Message":
        # What is added stays private.
        return Message(f"{self}{more}", self.public)


def from_builtin(name: str, detail: str, otherwise: str, label: str = "") -> Message:
    """A built-in's message. A plain `detail` is private unless the check is a public one; others see `otherwise`."""
    public = detail.public if isinstance(detail, Message) else detail if name.startswith(_PUBLIC_CHECKS) else otherwise
    return Message(f"{label or name}:  {detail}", f"{label or name}:  {public}")


class Failure(Exception):
    """A failure of a line, as it was given to NHC's `die`."""

    def __init__(
        self,
        message: Message,
        status: int = 1,
        code: str = "nhc-failed",
        subject: str = Subject.NODE,
        shared: bool = False,
        inconclusive: str | None = None,
    ) -> None:
        self.message = message
        self.status = status
        self.code = code
        self.subject = subject
        self.shared = shared
        self.inconclusive = inconclusive  # why it says nothing about the node, though NHC counts it


def find_signal(status: int) -> int | None:
    """The signal that ended a process with this status, if any. SIGALRM is a timeout, and doesn't count."""
    number = -status if status < 0 else status - 128
    return number if 0 < number < 32 and number != signal.SIGALRM else None


class BuiltinCall:
    """One call of a built-in, which is an `async def check_x(call)`.

    A built-in passes by returning, and fails with `raise call.die(...)`. It raises `BadInput` for arguments that make
    no sense, and `Unreadable` if it can't tell. `Hung` is a failure.
    """

    def __init__(self, name: str, args: list[str], host: Host, variables: Variables, acts: bool) -> None:
        self.name = name
        self.args = args
        self.host = host
        self.variables = variables
        self.acts = acts  # whether it may start, stop, kill, renice, mount or make anything
        self.subject = Subject.NODE  # what it is about, whether it passes or fails
        self.warnings: list[Message] = []
        self.notes: list[str] = []  # for the log
        self.status = 0  # for a helper function that answers by its status, such as `mcheck`
        self.inconclusive: str | None = None  # why its latest program gave no answer of its own

    def die(self, detail: str, status: int = 1, *, code: str = "", shared: bool = False, name: str = "") -> Failure:
        code = code or self.name.removeprefix("check_").replace("_", "-")
        message = from_builtin(self.name, detail, "failed", name)
        return Failure(message, status, code, self.subject, shared, self.inconclusive)

    def warn(self, detail: str) -> None:
        """Warns of something that NHC passes silently, but shouldn't. It never drains a node."""
        self.warnings.append(from_builtin(self.name, detail, "passed with a warning"))

    def padded_args(self, count: int) -> list[str]:
        """The first arguments, with "" for each that is missing."""
        return [*self.args, *[""] * count][:count]

    def flags(self) -> tuple[list[tuple[str, str]], list[str]]:
        return parse_flags(self.name, self.args)

    def parse_limit(self, text: str, parse: Callable[[str], int]) -> int | None:
        """A limit. One that can't be read gives None and a warning, as NHC passes such a line."""
        try:
            return parse(text)
        except BadInput as error:
            self.warn(f"{error}, so it is not checked.")
            return None

    async def run(self, argv: Sequence[str]) -> Completed:
        """Runs a program with the exported variables. Raises `Hung` at the deadline, and `OSError`."""
        return await self.host.run(argv, self.variables.environment)

    def start(self, command: str) -> subprocess.Popen[bytes]:
        """Starts an action with bash, in the background. Unlike a check's command, it may outlive the check."""
        assert self.acts
        nowhere, env = subprocess.DEVNULL, {**os.environ, **self.variables.environment}
        action = subprocess.Popen(
            ["/bin/bash", "-c", command], stdin=nowhere, stdout=nowhere, stderr=nowhere, env=env, start_new_session=True
        )
        start_thread(action.wait)
        return action
