"""Becomes another program, bound to some CPUs and free to lock memory. `numactl` is not on every node."""

import contextlib
import os
import resource
import signal
import sys

from nodevet.host.loads.lists import parse_list


def main(cpus: str, program: str, *arguments: str) -> None:
    if allowed := parse_list(cpus) & os.sched_getaffinity(0):
        os.sched_setaffinity(0, allowed)  # its memory then comes from their NUMA node
    # A service's limit is low by default. Anyone may go up to the hard limit.
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (resource.getrlimit(resource.RLIMIT_MEMLOCK)[1],) * 2)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would inherit that
    try:
        os.execv(program, [program, *arguments])
    except OSError as error:
        sys.exit(f"cannot run {program}: {error.strerror}")
