"""`hq guard` without click."""

from nodevet.cli import parse
from nodevet.schedulers.hyperqueue import guard


def fast(args: list[str]) -> int | None:
    if args[:1] != ["guard"]:
        return None
    options, command = parse(args[1:], ("--max-requeues",), ("--strict",)) or ({}, [])
    limits = options.get("--max-requeues", [])
    if not command or not all(limit.isdecimal() and len(limit) < 10 for limit in limits):
        return None
    return guard.run(command, "".join(limits[-1:]), "--strict" in options)
