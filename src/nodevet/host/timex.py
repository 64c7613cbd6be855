"""The error of the clock, as the time service has told it to the kernel."""

from nodevet.host import clock_probes
from nodevet.host.view import Host

UNSYNCHRONISED = 16.0  # seconds: the kernel's ceiling on the error


async def max_error(host: Host) -> float:
    """The bound on the clock's error in seconds. STA_UNSYNC is no guide: chrony leaves it set without `rtcsync`."""
    return await host.probe("adjtimex", clock_probes.clock_error) / 1e6
