"""`gate` for the common case, without click."""

import sys

from nodevet.api import gate
from nodevet.cli import parse


def fast(args: list[str]) -> int | None:
    options, rest = parse(args, ("--endpoint", "--group", "--gpus"), ("--fresh",)) or ({}, ["?"])
    if rest:
        return None
    groups = ",".join(options.get("--group", ()))
    fresh = "--fresh" in options or bool(groups)
    words = [
        "gate",
        "fresh" if fresh else "",
        groups and f"group={groups}",
        *(f"gpus={gpus}" for gpus in options.get("--gpus", ())[-1:]),
    ]
    sockets = gate.sockets(options.get("--endpoint", []))
    reply = gate.ask_first(sockets, words, gate.fresh_timeout(groups) if fresh else gate.QUICK_TIMEOUT)
    if reply and reply.status:
        sys.stderr.write(f"nodevet: {reply.sentence}\n")
    return reply.status if reply else None
