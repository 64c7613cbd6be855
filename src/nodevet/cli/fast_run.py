"""`run` for the common case, without click."""

import posix

from nodevet.api import gate
from nodevet.cli import parse
from nodevet.jobs.run import MAX_REQUEUES, Guard


def fast(args: list[str]) -> int | None:
    options, command = parse(args, ("--endpoint", "--gpus", "--max-requeues")) or ({}, [])
    sockets = gate.sockets(options.get("--endpoint", []))
    limit = options.get("--max-requeues", [str(MAX_REQUEUES)])[-1]
    if not (command and limit.isdecimal() and all(sockets)):
        return None
    if (
        "--endpoint" not in options
        and not any(posix.access(path, posix.F_OK) for path in sockets)
        and posix.access("/etc/nodevet", posix.F_OK)
    ):
        return None  # the configuration may name another socket
    guard = Guard(sockets, options["--gpus"][-1] if "--gpus" in options else None, int(limit))
    guard.named = guard.expects_agent = "--endpoint" in options
    return guard.run(command)
