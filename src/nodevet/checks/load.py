from nodevet.checks import Check, failed, passed
from nodevet.host import Host, cpus
from nodevet.model import Finding, Severity, Subject


class Load(Check, tag="load"):
    """The load average over five minutes is in proportion to the CPUs that are online.

    Codes: `load-high`.
    """

    max_per_cpu: float = 4.0
    """The highest load for each hardware thread. A node that is fully used has 1."""
    severity: Severity = Severity.WARNING
    """Only a warning by default, as a job can cause it."""

    async def run(self, host: Host) -> Finding:
        load, count = cpus.load(host), cpus.online(host)
        seen = f"the load is {load:g} on {count} CPUs"
        if load > self.max_per_cpu * count:
            return failed(Subject.NODE, "load-high", f"{seen}, the limit is {self.max_per_cpu * count:g}")
        return passed(Subject.NODE, seen)
