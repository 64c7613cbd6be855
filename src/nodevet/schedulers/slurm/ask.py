"""How Slurm's hooks ask the agent. Every job loads this, so it imports next to nothing."""

from nodevet.api.gate import Reply
from nodevet.jobs.gate import Gate
from nodevet.jobs.job import Job, environment

HOOKS = ("prolog", "epilog", "healthcheck")
TIMEOUT = 45  # Slurm ends a health check after 60 s, and takes that for a pass
JOB_ID = environment().get("SLURM_JOB_ID", "")  # read now: the slow way hides it from the checks
FOR_CHECKS = 2 / 3  # of a hook's time; the rest is for the controller


def ask_agent(hook: str, sockets: list[str], seconds: float) -> Reply | None:
    """Asks about the whole node, after fresh checks. The Epilog also tells how the job ended."""
    gate = Gate(sockets)
    reply = gate.ask_fresh(["gate"], seconds * FOR_CHECKS)
    if hook == "epilog" and reply and reply.answered and (status := job_status()) is not None:
        job, uid, nodes = Job(JOB_ID), _number("SLURM_JOB_UID"), _number("SLURM_JOB_NUM_NODES")
        if status:
            gate.record(job, status, uid)
        else:  # Slurm also gives 0 for a job that it has ended itself
            gate.ask(["ended", f"job={job.id}", uid and f"uid={uid}", nodes and f"nodes={nodes}"], 2)
    return reply


def job_status() -> int | None:
    """The exit status that Slurm has given the Epilog, as a shell would show it."""
    status, _, signal = environment().get("SLURM_JOB_EXIT_CODE2", "").partition(":")
    if not (status.isdecimal() and signal.isdecimal()):
        return None
    return 128 + int(signal) if int(signal) else int(status)


def _number(variable: str) -> str:
    value = environment().get(variable, "")
    return value if value.isdecimal() else ""


def for_this_node(path: str) -> str:
    """The path with the node's name for `%n`, as in slurm.conf."""
    return path.replace("%n", environment().get("SLURMD_NODENAME") or "%n")
