"""Makes one reset, and tells a reset that failed from one that was refused or never began."""

import os
import re
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from nodevet.agent.handle import RepairError
from nodevet.agent.repair_commands import CommandResult
from nodevet.agent.reset.clients import GpuClients
from nodevet.agent.reset.holders import describe_holders, find_holders
from nodevet.host import Host
from nodevet.model import Decision, Granted, Refused

# nvidia-smi exits 255 for these as for a failure, so only its words tell.
_BUSY = re.compile(
    r"in use by another (client|process)|(being used|in use) by one or more other processes|resource busy",
    re.IGNORECASE,
)
_SUCCEEDED = "was successfully reset"
# nvidia-smi's statuses for a bad argument, no permission, no library and too old a library; and chroot's own failure.
_SETUP_ERRORS = (2, 4, 12, 13, 125)


class ResetFailure(NamedTuple):
    """A reset that was made, and did not work."""

    problem: str


ResetResult = ResetFailure | Refused | None  # None is a success


async def is_free(host: Host, address: str) -> Decision:
    """Refuses while a job, or a process that we don't know, has the GPU open."""
    strangers = [holder for holder in await find_holders(host, address) or () if not holder.is_usual]
    return Refused(f"it is in use by {describe_holders(strangers)}") if strangers else Granted()


async def reset_gpu(
    host: Host, address: str, clients: GpuClients, may_go_on: Callable[[], Awaitable[Decision]]
) -> ResetResult:
    """Stops more clients for as long as the reset is refused. The caller puts them back."""

    async def reset() -> CommandResult:
        if isinstance(answer := await may_go_on(), Refused):  # stopping clients takes time, in which a job may start
            raise RepairError(answer.reason)
        return await clients.programs.reset(address)

    try:
        await clients.stop_monitors(await find_holders(host, address) or ())
        await clients.end_persistence(address)
        done = await reset()
        if _is_busy(done) and await may_go_on() and await clients.pause_pods():
            done = await reset()
        if _is_busy(done) and await _persistence_may_hold(host, address) and await clients.stop_persistence_daemon():
            done = await reset()
    except RepairError as error:
        return Refused(str(error))
    if done.output.status in _SETUP_ERRORS:
        done = done._replace(could_run=False)
    return await judge_reset(host, address, done)


async def _persistence_may_hold(host: Host, address: str) -> bool:
    holders = await find_holders(host, address)
    return holders is None or any(holder.is_persistence_daemon for holder in holders)


def _is_busy(done: CommandResult) -> bool:
    text = f"{done.output.stdout}\n{done.output.stderr}"
    # A wrapper whose last command starts the clients again exits 0 after a refusal too.
    refused = _BUSY.search(text) and (done.problem or _SUCCEEDED not in text)
    return bool(refused) or done.output.status == os.EX_TEMPFAIL


async def judge_reset(host: Host, address: str, done: CommandResult) -> ResetResult:
    """What the ending of `nvidia-smi`, or of a site's own command, says of the reset."""
    if _is_busy(done):
        holders = describe_holders(await find_holders(host, address) or ())
        return Refused(f"it is in use by {holders or 'another client, such as the module nvidia_drm'}")
    if not done.problem:
        return None
    if not done.could_run:
        return Refused(done.problem)
    if isinstance(answer := await is_free(host, address), Refused):  # a wrapper may hide the refusal's words
        return answer
    return ResetFailure(done.problem)
