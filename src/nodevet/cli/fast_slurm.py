"""Slurm's hooks for the good case, without click: the agent answers, and work may start."""

import time

from nodevet.api import gate
from nodevet.cli import parse
from nodevet.schedulers.slurm import ask

BEGAN = time.monotonic()
reply: gate.Reply | None = None  # kept, so that the slow way need not have the checks run again


def fast(args: list[str]) -> int | None:
    global reply
    options, rest = parse(args[1:], ("--endpoint", "--config", "--timeout")) or ({}, ["?"])
    hook, seconds = "".join(args[:1]), options.get("--timeout", [str(ask.TIMEOUT)])[-1].removesuffix("s")
    sockets = gate.sockets(options.get("--endpoint", []))
    if rest or hook not in ask.HOOKS or not (seconds.isdecimal() and 0 < int(seconds) < 86400):
        return None
    if hook == "epilog" and ask.job_status() == gate.NODE_AT_FAULT:
        return None  # the job is to be requeued, before anything can take the hook's time
    reply = ask.ask_agent(hook, sockets, int(seconds))
    if not reply or reply.status:
        return None
    if hook == "healthcheck":
        from nodevet.schedulers.slurm import traces

        if any(traces.time_of(path, trace) for path in sockets for trace in (traces.DRAINED, traces.OUR_DRAIN)):
            return None  # there may be a drain to lift
    return 0
