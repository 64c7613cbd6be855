from nodevet.checks import Check, failed, passed, skipped
from nodevet.config import Duration
from nodevet.host import Host, clock_probes
from nodevet.model import Finding

SUBJECT = "clock"
UNSYNCHRONISED = 16.0  # seconds: the kernel's ceiling on the error


class Clock(Check, tag="clock"):
    """A time service, such as chrony, ntpd or systemd-timesyncd, keeps the clock synchronised.

    Codes: `clock-unsynchronised`.
    """

    max_error: Duration = Duration(UNSYNCHRONISED)
    """The kernel's bound on the error must be below this. It grows by 1.8 s an hour once the time service stops."""
    required: bool = True
    """With `false`, it is skipped until the clock has been seen synchronised. Many VMs keep time in other ways."""

    async def run(self, host: Host) -> Finding:
        expected = self.required or SUBJECT in self.notes.seen
        try:
            error = Duration(await host.probe("adjtimex", clock_probes.clock_error) / 1e6)
        except OSError as refusal:  # some sandboxes forbid even asking
            if expected or isinstance(refusal, ChildProcessError):
                raise
            return skipped(f"cannot ask about the clock: {refusal.strerror}", SUBJECT)
        if error < UNSYNCHRONISED:
            self.notes.seen[SUBJECT] = ""
            if error < self.max_error:
                return passed(SUBJECT, f"the clock is synchronised to within {error}")
            message = f"the clock may be {error} off, the limit is {self.max_error}"
            return failed(SUBJECT, "clock-unsynchronised", message)
        if not expected:
            return skipped("the clock has not been seen synchronised", SUBJECT)
        return failed(SUBJECT, "clock-unsynchronised", "the clock is not synchronised; is a time service running?")
