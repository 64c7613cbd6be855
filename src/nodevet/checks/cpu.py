from nodevet.checks import Check, failed, passed, unknown
from nodevet.config import OptionError
from nodevet.host import Host, cpus
from nodevet.model import Finding, Subject


class Cpu(Check, tag="cpu"):
    """Exactly the expected processors are online. The agent's own cpuset makes no difference.

    Codes: `cpu-count`.
    """

    sockets: int | None = None
    """Processor packages."""
    cores: int | None = None
    """Cores, over all sockets."""
    threads: int | None = None
    """Hardware threads, over all cores: what Linux calls CPUs."""

    def __post_init__(self) -> None:
        if not (self.sockets or self.cores or self.threads):
            raise OptionError("threads", "this key, cores or sockets is required")

    async def run(self, host: Host) -> Finding:
        found = await cpus.topology(host)
        counts = [(what, has, getattr(self, what)) for what, has in found.items()]
        if wrong := [f"{has} {what}, expected {want}" for what, has, want in counts if has and want and has != want]:
            return failed(Subject.NODE, "cpu-count", f"the node has {'; '.join(wrong)}")
        if untold := [what for what, has, want in counts if want and not has]:
            return unknown(Subject.NODE, f"the kernel does not tell the number of {' or '.join(untold)}")
        return passed(Subject.NODE, ", ".join(f"{what}: {has}" for what, has, _ in counts if has))
