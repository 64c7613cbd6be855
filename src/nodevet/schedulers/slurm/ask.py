"""How Slurm's hooks ask the agent. Every job loads this, so it imports next to nothing."""

from nodevet.api.gate import Reply
from nodevet.api.job_gpus import JobGpus
from nodevet.jobs.gate import Gate
from nodevet.jobs.job import Job, environment

HOOKS = ("prolog", "epilog", "healthcheck")
TIMEOUT = 45  # Slurm ends a health check after 60 s, and takes that for a pass
JOB_ID = environment().get("SLURM_JOB_ID", "")  # read now: the slow way hides it from the checks
UNKNOWN_REQUEST = 2  # the status of a reply
FOR_CHECKS = 2 / 3  # of a hook's time; the rest is for the controller


def ask_agent(hook: str, sockets: list[str], seconds: float) -> Reply | None:
    """Asks about the whole node, after fresh checks. The Prolog also tells of a job's start, the Epilog of its end."""
    gate = Gate(sockets)
    reply = gate.ask_fresh(["gate", f"job={JOB_ID}" if hook == "prolog" and JOB_ID else ""], seconds * FOR_CHECKS)
    if hook == "epilog" and reply and reply.answered and (status := job_status()) is not None:
        told = gate.ask(["ended", f"job={JOB_ID}", f"status={status}", *_ABOUT_THE_JOB], 2)
        if told and told.status == UNKNOWN_REQUEST and status:  # 0.1.0 takes only the status, and 0 may be no success
            gate.record(Job(JOB_ID), status, _number("SLURM_JOB_UID"))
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


def _describe_job() -> list[str]:
    """The words for what Slurm tells the Epilog. Its start is among them from 23.02 on."""
    variables = {"uid": "SLURM_JOB_UID", "nodes": "SLURM_JOB_NUM_NODES", "since": "SLURM_JOB_START_TIME"}
    numbers = [f"{word}={value}" for word, variable in variables.items() if (value := _number(variable))]
    return [*numbers, *JobGpus.from_environment(environment(), []).words()]


_ABOUT_THE_JOB = _describe_job()  # now, like `JOB_ID`
