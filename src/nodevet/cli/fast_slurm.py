"""Slurm's hooks for the good case, without click: the agent answers, and work may start."""

import time

from nodevet.api import gate
from nodevet.cli import parse
from nodevet.jobs.environment import job_id, variable

TIMEOUT = 45  # Slurm ends a health check after 60 s, and takes that for a pass
BEGAN = time.monotonic()
_ASKS = {"prolog": "group=prolog", "epilog": "group=epilog", "healthcheck": "fresh"}
asked: int | None = None  # the agent's status, so that the slow way need not run the checks again


def fast(args: list[str]) -> int | None:
    global asked
    options, rest = parse(args[1:], ("--endpoint", "--config", "--timeout")) or ({}, ["?"])
    hook, seconds = "".join(args[:1]), options.get("--timeout", [str(TIMEOUT)])[-1].removesuffix("s")
    sockets = [for_this_node(path) for path in gate.sockets(options.get("--endpoint", []))]
    if rest or hook not in _ASKS or not (seconds.isdecimal() and 0 < int(seconds) < 86400):
        return None
    within = int(seconds) / 3
    answer = gate.ask_first(sockets, ["gate", _ASKS[hook], f"within={within:.3f}"], within * 1.25)
    asked = answer[0] if answer else None
    if hook == "epilog" and asked in (0, 1):
        tell_outcome(sockets)
    if hook == "healthcheck" and asked == 0:
        from nodevet.schedulers.slurm import traces

        if any(traces.time_of(path, traces.DRAINED) for path in sockets):
            return None  # there may be a drain to lift
    return 0 if asked == 0 else None


def for_this_node(path: str) -> str:
    """`%n` is the node's name, as in slurm.conf."""
    return path.replace("%n", variable("SLURMD_NODENAME") or "%n")


def tell_outcome(sockets: list[str]) -> None:
    status, _, signal = (variable("SLURM_JOB_EXIT_CODE2") or "").partition(":")
    if status.isdecimal() and signal.isdecimal():
        outcome = [f"job={job_id()}", f"status={128 + int(signal) if int(signal) else status}"]
        uid = variable("SLURM_JOB_UID") or ""
        gate.ask_first(sockets, ["job", *outcome, f"uid={uid}" if uid.isdecimal() else ""], 2)
