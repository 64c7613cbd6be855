"""How Slurm's hooks ask the agent. Every job loads this, so it imports next to nothing."""

from nodevet.api.gate import Reply
from nodevet.jobs.gate import Gate
from nodevet.jobs.job import Job, environment

HOOKS = ("prolog", "epilog", "healthcheck")
TIMEOUT = 45  # Slurm ends a health check after 60 s, and takes that for a pass
FOR_CHECKS = 2 / 3  # of a hook's time; the rest is for the controller


def ask_agent(hook: str, sockets: list[str], seconds: float) -> Reply | None:
    """Asks about the whole node, after fresh checks. The Epilog also tells how the job ended."""
    gate, variables = Gate(sockets), environment()
    reply = gate.ask_fresh(["gate"], seconds * FOR_CHECKS)
    status, _, signal = variables.get("SLURM_JOB_EXIT_CODE2", "").partition(":")
    if hook == "epilog" and reply and reply.answered and status.isdecimal() and signal.isdecimal():
        uid = variables.get("SLURM_JOB_UID", "")
        gate.record(Job.from_environment(), 128 + int(signal) if int(signal) else int(status), uid * uid.isdecimal())
    return reply


def for_this_node(path: str) -> str:
    """The path with the node's name for `%n`, as in slurm.conf."""
    return path.replace("%n", environment().get("SLURMD_NODENAME") or "%n")
