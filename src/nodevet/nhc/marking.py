"""Tells the resource manager how a run of `nodevet nhc` went. Trouble here never changes the exit status."""

import asyncio
import contextlib
import shlex
from collections.abc import Awaitable, Callable

from nodevet.host import Host, Hung
from nodevet.nhc.call import Variables
from nodevet.nhc.log import NhcLog

TIMEOUT = 20.0  # seconds, apart from the checks' own

# Takes the node's name and the failure, drains or resumes the node, and returns a line for the log if there is one.
# The caller provides it, because this package may not import a scheduler.
MarkInSlurm = Callable[[Host, Variables, str, str | None], Awaitable[str | None]]


class MarkingFailed(Exception):
    """Slurm could not be asked, or refused."""


async def mark_node(host: Host, variables: Variables, log: NhcLog, failure: str | None, in_slurm: MarkInSlurm) -> None:
    """Takes the node offline for this failure, or brings it online if there is none."""
    node, which = variables.get("HOSTNAME"), "OFFLINE" if failure else "ONLINE"
    own = variables.get(f"{which}_NODE")
    stock = f"{variables.get('HELPERDIR')}/node-mark-{which.lower()}"
    if variables.get("NHC_RM") == "slurm" and own in ("", stock):
        await _try_each_name(host, variables, log, failure, in_slurm)
        return
    try:
        argv = ["/bin/bash", "-c", f'{own or shlex.quote(stock)} "$@"', "nhc", node, *filter(None, [failure])]
        done = await host.within(TIMEOUT).run(argv, variables.environment)
        log.write(done.stdout + done.stderr)
    except (Hung, OSError) as error:
        log.warning(f"{own or stock} failed:  {error or 'no answer'}")


async def _try_each_name(host: Host, variables: Variables, log: NhcLog, failure: str | None, mark: MarkInSlurm) -> None:
    # Slurm usually knows a node by its short name, and tells a HealthCheckProgram which.
    full = variables.get("HOSTNAME")
    names = [*dict.fromkeys(filter(None, (variables.get("SLURMD_NODENAME"), full, full.partition(".")[0])))]
    problem = "no answer"
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(TIMEOUT):
            for attempt, name in enumerate(names * 2):
                if attempt == len(names):
                    await _pause()
                try:
                    if done := await mark(host, variables, name, failure):
                        log.info(f"{variables.get('NAME')}:  {done}")
                    return
                except MarkingFailed as error:
                    problem = str(error)
    log.warning(f"Slurm was not told:  {problem}")


async def _pause() -> None:
    """Waits for a time of this node's own, so that a busy controller is not asked again by all nodes at once."""
    import random  # few runs need it

    await asyncio.sleep(random.uniform(0.2, 2))
