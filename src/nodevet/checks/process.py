import os
from functools import cached_property

from nodevet.checks import Check, failed, passed, unknown
from nodevet.config import OptionError
from nodevet.host import Host, Hung, Unreadable, processes
from nodevet.model import Finding


class Process(Check, tag="process"):
    """A program is running. Zombies don't count. Where `hidepid` may be hiding it, the outcome is `unknown`.

    Codes: `process-missing`.
    """

    name: str
    """The program's name, as `ps -e` shows it, whatever title it gives itself. Its first 15 characters are compared."""
    user: str = ""
    """The user that it must run as, by name or number. Without this, any user's process of that name will do."""
    command_line: str = ""
    """Text that its command line must contain, such as the script that an interpreter runs."""
    min_count: int = 1
    """How many such processes there must be."""

    def __post_init__(self) -> None:
        self.name = (os.path.basename(self.name) if self.name.startswith("/") else self.name).removesuffix(":")
        if not self.name:
            raise OptionError("name", "must be the name of a program")
        if self.min_count < 1:
            raise OptionError("min_count", "must be 1 or more")

    async def run(self, host: Host) -> Finding:
        subject = f"service:{self.name}"
        try:
            # Looking at those found last time spares reading the whole table.
            pids = await self._matching(host, await processes.among(host, self._found))
            if len(pids) < self.min_count:
                pids = await self._matching(host, await processes.table(host))
            self._found[:] = pids[: self.min_count]
            if len(pids) >= self.min_count:
                return passed(subject, f"{self.name} is running")
            if await processes.hidden(host):
                return unknown(subject, f"cannot see whether {self.name} runs: /proc has hidepid; run as root")
        except Hung:
            return unknown(subject, f"cannot see whether {self.name} runs: no answer within {self.timeout}")
        except Unreadable as error:
            return unknown(subject, str(error))
        how = (self.user and f" as {self.user}") + (self.command_line and f" with {self.command_line!r}")
        seen = f"has {len(pids)} running{how}, expected {self.min_count}" if pids else f"is not running{how}"
        return failed(subject, "process-missing", f"{self.name} {seen}")

    async def _matching(self, host: Host, table: list[processes.ProcessEntry]) -> list[int]:
        pids = [process.pid for process in table if process.runs(self.name)]
        if pids and self.user:
            uid = await processes.user_id(host, self.user)
            pids = [pid for pid, owner in (await processes.owners(host, pids)).items() if owner == uid]
        if pids and self.command_line:
            lines = await processes.command_lines(host, pids, self.name)
            pids = [pid for pid, line in lines.items() if self.command_line in line]
        return pids

    @cached_property
    def _found(self) -> list[int]:
        return []
