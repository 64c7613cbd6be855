"""What a built-in check is given, and how it answers."""

import getopt
import os
import re
import signal
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from nodevet.errors import BadInput
from nodevet.host import Host
from nodevet.host.commands import Completed
from nodevet.model import Subject
from nodevet.nhc.flags import LETTERS
from nodevet.nhc.messages import Message, from_builtin
from nodevet.runtime.threads import start_thread

PATH = "/sbin:/usr/sbin:/bin:/usr/bin"
# What a shell prints when it gives up starting a process.
NO_FORK = re.compile(r"^\S+: (?:(?:line )?\d+: )?(?:fork: (?!retry)|Cannot fork)", re.MULTILINE)
Value = str | Sequence[str] | Mapping[int, str]


@dataclass
class Variables:
    """The shell's, whether or not one has been started."""

    values: dict[str, str] = field(default_factory=dict)
    exported: set[str] = field(default_factory=set)
    unsent: dict[str, Value] = field(default_factory=dict)  # what the shell has yet to hear

    def get(self, name: str, default: str = "") -> str:
        """Like `${name:-default}`."""
        return self.values.get(name) or default

    def is_on(self, name: str) -> bool:
        return self.get(name, "0") != "0"

    def set(self, values: Mapping[str, Value], export: bool = False) -> None:
        """A sequence is an array, and a mapping a sparse one. Only the shell sees those."""
        self.values |= {name: value for name, value in values.items() if isinstance(value, str)}
        self.unsent |= values
        if export:
            self.exported.update(values)

    @property
    def environment(self) -> dict[str, str]:
        return {name: self.values[name] for name in self.exported if name in self.values}


@dataclass
class Failure(Exception):
    """What `die` was told."""

    message: Message
    status: int = 1
    code: str = "nhc-failed"
    subject: str = Subject.NODE
    shared: bool = False
    broken: str = ""  # why it says nothing of the node, though NHC counts it


def signal_of(status: int) -> int:
    """The signal that ended a process with this status, or 0. SIGALRM is a timeout, and so none."""
    number = -status if status < 0 else status - 128
    return number if 0 < number < 32 and number != signal.SIGALRM else 0


@dataclass
class BuiltinCall:
    """A built-in is `async def check_x(call)`. It passes by returning, and fails with `raise call.die(...)`.

    It raises `BadInput` for arguments that make no sense, and `Unreadable` if it can't tell. `Hung` is a failure.
    """

    name: str
    args: list[str]
    host: Host
    variables: Variables
    acts: bool  # whether it may start, stop, kill, renice, mount or make anything
    subject: str = Subject.NODE  # what it is about, whether it passes or fails
    warnings: list[Message] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # for the log
    status: int = 0  # for a helper function that answers by its status, such as `mcheck`
    broken: str = ""  # why its latest program gave no answer of its own

    def die(self, detail: str, status: int = 1, *, code: str = "", shared: bool = False, name: str = "") -> Failure:
        code = code or self.name.removeprefix("check_").replace("_", "-")
        return Failure(from_builtin(self.name, detail, "failed", name), status, code, self.subject, shared, self.broken)

    def warn(self, detail: str) -> None:
        """For what NHC passes silently, but shouldn't. It never drains a node."""
        self.warnings.append(from_builtin(self.name, detail, "passed with a warning"))

    def flags(self) -> tuple[list[tuple[str, str]], list[str]]:
        """As `getopts` reads them: the letters with their values, in order, and the remaining words."""
        try:
            found, rest = getopt.getopt(self.args, LETTERS[self.name])
        except getopt.GetoptError as error:
            raise BadInput(str(error)) from None
        return [(flag[1], value) for flag, value in found], rest

    async def run(self, argv: Sequence[str], seconds: float | None = None) -> Completed:
        """With the exported variables. Raises `Hung` after `seconds` or at the deadline, and `OSError`."""
        host = self.host
        if seconds is not None and (sooner := host.within(seconds)).deadline < host.deadline:
            host = sooner
        return await host.run(argv, self.variables.environment)

    def start(self, command: str) -> subprocess.Popen[bytes]:
        """An action, by bash, in the background. Unlike a check's command, it may outlive the check."""
        assert self.acts
        nowhere, env = subprocess.DEVNULL, {**os.environ, **self.variables.environment}
        action = subprocess.Popen(
            ["/bin/bash", "-c", command], stdin=nowhere, stdout=nowhere, stderr=nowhere, env=env, start_new_session=True
        )
        start_thread(action.wait)
        return action
