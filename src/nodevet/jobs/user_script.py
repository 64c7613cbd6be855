"""A user's `--health-check`, as a check."""

from nodevet.checks.script import Script
from nodevet.host.commands import Completed, DeadlineMissed


class UserScript(Script):
    """A script that also fails when it is killed or can't fork, as it holds back only its user's work."""

    def interruption(self, ending: Completed | DeadlineMissed) -> str:
        return ""
