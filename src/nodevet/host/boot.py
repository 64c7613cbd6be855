"""Which boot this is, and how long ago it began."""

from nodevet.host.view import Host


def boot_id(host: Host) -> str:
    """The kernel's id of this boot. It is empty if it can't be read, which is never evidence of a reboot."""
    try:
        return host.read("/proc/sys/kernel/random/boot_id").strip()
    except OSError:
        return ""


def uptime(host: Host) -> float:
    try:
        return float(host.read("/proc/uptime").split()[0])
    except (OSError, ValueError, IndexError):
        return host.clock()
