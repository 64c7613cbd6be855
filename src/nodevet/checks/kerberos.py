from nodevet.checks import Check, failed, passed, unknown
from nodevet.host import Host, Hung
from nodevet.host.commands import DeadlineMissed
from nodevet.model import Finding


class Kerberos(Check, tag="kerberos"):
    """A credential cache holds a ticket that has not expired, as `klist -s` tells. Without `klist` it is `unknown`.

    Codes: `ticket-invalid`, `ticket-cache-hung`.
    """

    cache: str = ""
    """Such as `FILE:/tmp/krb5cc_0` or `KEYRING:persistent:0`. By default, that of the agent's user."""

    async def run(self, host: Host) -> Finding:
        subject, cache = f"kerberos:{self.cache or 'default'}", self.cache or "the default cache"
        try:
            done = await host.run(["klist", "-s"], {"KRB5CCNAME": self.cache} if self.cache else {}, subject)
        except Hung as hung:
            if isinstance(hung, DeadlineMissed) and (why := hung.find_interruption()):
                return unknown(subject, f"klist {why}")
            return failed(subject, "ticket-cache-hung", f"klist hangs on {cache}: no answer within {self.timeout}")
        except OSError as error:
            return unknown(subject, f"cannot run klist: {error.strerror}")
        if why := done.find_interruption():
            return unknown(subject, f"klist {why}")
        if done.status == 0:
            return passed(subject, f"{cache} holds a valid ticket")
        if done.status == 1:
            return failed(subject, "ticket-invalid", f"{cache} holds no valid Kerberos ticket")
        return unknown(subject, f"klist ended with status {done.status}")

    async def preflight(self, host: Host) -> str:
        return "" if await host.which("klist") else "cannot run klist: no such program"
