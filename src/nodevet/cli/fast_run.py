"""`run` for the common case, without click."""

import posix

from nodevet.api import gate
from nodevet.cli import parse
from nodevet.jobs.gate import Gate
from nodevet.jobs.job import MAX_REQUEUES, Job, spans_nodes
from nodevet.jobs.run import run_guarded


def fast(args: list[str]) -> int | None:
    options, command = parse(args, ("--endpoint", "--gpus", "--max-requeues")) or ({}, [])
    sockets, named = gate.sockets(options.get("--endpoint", [])), "--endpoint" in options
    limit = options.get("--max-requeues", [str(MAX_REQUEUES)])[-1]
    if not (command and limit.isdecimal() and all(sockets)) or spans_nodes(command):
        return None
    if not (named or any(posix.access(path, posix.F_OK) for path in sockets)):
        return None  # the configuration may name another socket
    job = Job.from_environment(options["--gpus"][-1] if "--gpus" in options else None, int(limit))
    return run_guarded(command, job, Gate(sockets, named=named))
