"""One run of a file with no agent: top to bottom, under one deadline."""

import asyncio
import math
import re
import shlex
import signal
from pathlib import Path

from nodevet.errors import BadInput
from nodevet.nhc import conf, match, site
from nodevet.nhc.call import TIMED_OUT, Failure, Message
from nodevet.nhc.log import NhcLog
from nodevet.nhc.session import NhcSession


class StandaloneRun:
    def __init__(self, session: NhcSession, log: NhcLog) -> None:
        self.session = session
        self.log = log
        self.failures: list[Failure] = []
        self.status = 0
        self.conclusive = True  # whether passing shows that the node is well
        self.reason: str | None = None  # the first failure while marking was on, as any user may read it
        self._line = ""

    async def execute(self) -> None:
        loop, work = asyncio.get_running_loop(), asyncio.create_task(self._run_lines())
        signals = signal.SIGHUP, signal.SIGINT, signal.SIGTERM

        def end(number: signal.Signals) -> None:
            if work.cancel():
                self._fail(Failure(Message(f"Terminated by signal {number.name}."), 128 + number))

        for number in signals:
            loop.add_signal_handler(number, end, number)
        await asyncio.wait([work])
        for number in signals:
            loop.remove_signal_handler(number)
        try:
            work.cancelled() or work.result()
        except TimeoutError:
            doing = f' while executing "{self._line}"' if self._line else ""
            self._fail(Failure(Message(f"Script timed out{doing}.", "Script timed out."), TIMED_OUT))

    async def _run_lines(self) -> None:
        session, variables, began = self.session, self.session.variables, asyncio.get_running_loop().time()
        first_limit, only = int(variables.get("TIMEOUT")), variables.get("EVAL_LINE")
        session.host.deadline = began + first_limit if first_limit and not only else math.inf
        session.load(scripts := site.Scripts.in_folder(Path(variables.get("INCDIR"))))
        if scripts.own and not await self._run_line(":"):  # reading them may set anything, or die
            return
        for command in [only] if only else await self._commands_for_host():
            self._line = command
            self.log.info(f'Running check:  "{command}"', only_if="VERBOSE")
            if not await self._run_line(command):
                return
            if (limit := variables.get("TIMEOUT")).isdecimal():  # in the file, it can only give more time
                session.host.deadline = max(session.host.deadline, began + int(limit))
        if self.failures:
            self.status = min(len(self.failures), 255)
            self.log.error(f"{len(self.failures)} health checks failed.")

    async def _commands_for_host(self) -> list[str]:
        variables, commands = self.session.variables, []
        lines = conf.parse(conf.read(Path(variables.get("CONFFILE"))))
        hostname, external = variables.get("HOSTNAME"), "NHC_MCHECK_DELIM[0]" in variables.values
        if not any(conf.is_check(line.command) for line in lines):  # it may have been cut short
            self.log.warning(f"{variables.get('CONFFILE')} holds no check, so the node is not resumed")
            self.conclusive = False
        for line in lines:
            if not line.command:
                self.log.warning(f"line {line.number} has no `target ||`, and is skipped:  {line.target}")
                continue
            try:
                if external:
                    ours = not (await self.session.run(shlex.join(["mcheck", hostname, line.target]))).status
                else:
                    ours = match.matches(hostname, line.target)
            except BadInput as error:
                self.log.warning(f"line {line.number} is skipped:  {error}")
            else:
                commands += [line.command] * ours
        return commands

    async def _run_line(self, command: str) -> bool:
        """Runs a line and reports its failures. Returns whether to go on."""
        result = await self.session.run(command)
        check_all = self.session.variables.is_on("NHC_CHECK_ALL")
        for warning in (*result.warnings, *(f"cannot tell:  {why}" for why in result.unknowns)):
            self.log.warning(warning)
        self.conclusive &= not result.unknowns
        if result.exited and not result.failures:
            self.status = result.status % 256
            self.conclusive = False
            return False
        if result.status and not result.failures:
            program = command.split()[0] if re.match(r"[\w/.-]+(\s|$)", command) else "line"
            ending = f"returned {result.status}"
            failure = Failure(Message(f"Check {command} {ending}", f"Check {program} {ending}"), result.status)
            if check_all:
                self.log.warning(f"{failure.message}, which with NHC_CHECK_ALL is no failure")
            else:
                self.log.info(f"Node Health Check failed.  {failure.message}")
                result.failures.append(failure)
        for failure in result.failures[: None if check_all else 1]:
            self._fail(failure)
        return not result.exited and (check_all or not result.failures)

    def _fail(self, failure: Failure) -> None:
        self.failures.append(failure)
        if self.session.variables.is_on("MARK_OFFLINE") and not self.reason:
            self.reason = failure.message.public
        self.status = failure.status
        self.log.error(f"Health check failed:  {failure.message}")
