"""What the time service has told the kernel."""

from nodevet.host.view import Host

UNSYNCHRONISED = 16.0  # seconds: the kernel's ceiling on the error


async def max_error(host: Host) -> float:
    """Seconds. A better sign than STA_UNSYNC, which chrony leaves set unless it has `rtcsync`."""
    return float(await host.probe("adjtimex", "clock_error")) / 1e6
