"""What a guard can find out with no agent: the user's own script, and the node's checks."""

import os
import shlex
import shutil
from pathlib import Path

from nodevet import policy
from nodevet.agent import settings
from nodevet.agent.once import check_once
from nodevet.checks.script import CommandLine
from nodevet.config import Duration
from nodevet.errors import BadInput
from nodevet.host.subject_locks import SubjectLocks
from nodevet.jobs.user_script import UserScript
from nodevet.model import Verdict

TIMEOUT = Duration(60)


class HealthCheck:
    """`--health-check SCRIPT`: it passes with status 0, and fails with any other or by hanging."""

    def __init__(self, script: str, timeout: float = TIMEOUT) -> None:
        try:
            program, *arguments = [script] if os.path.exists(script) else shlex.split(script)
        except ValueError:
            raise BadInput(f"--health-check: {script!r} is not a program with its arguments") from None
        found = program if os.path.isfile(program) else shutil.which(program)
        if not found or not os.access(found, os.X_OK):
            raise BadInput(f"--health-check: {program} {'is not executable' if found else 'was not found'}")
        self.name = os.path.basename(found)
        command = CommandLine((os.path.abspath(found), *arguments))
        self._check = UserScript(command=command, timeout=Duration(timeout), fail_after=1, folder=Path.cwd())

    async def run(self, turns: SubjectLocks | None = None) -> Verdict:
        """`degraded` with an `unknown` check if the script could not be run."""
        return await check_once(settings.AgentOptions(), {self.name: self._check}, turns=turns)

    async def obstacle(self) -> str:
        """Why work may not start, or ""."""
        return policy.obstacle(await self.run())
