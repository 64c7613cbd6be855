"""What the time service has told the kernel."""

from nodevet.host import clock_probes
from nodevet.host.view import Host

UNSYNCHRONISED = 16.0  # seconds: the kernel's ceiling on the error


async def max_error(host: Host) -> float:
    """Seconds. A better sign than STA_UNSYNC, which chrony leaves set unless it has `rtcsync`."""
    return await host.probe("adjtimex", clock_probes.clock_error) / 1e6
