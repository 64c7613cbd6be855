import ipaddress
import os

from msgspec.structs import replace

from nodevet.checks import Check, failed, passed
from nodevet.config import OptionError
from nodevet.host import Host, Hung, sockets
from nodevet.model import Finding


class TcpPort(Check, tag="tcp_port"):
    """A TCP port takes a connection. Nothing is sent.

    It is `shared` by default, unless `host` is `localhost`, a loopback address or this node's host name.

    Codes: `port-unreachable`.
    """

    host: str = "localhost"
    """A name or an address. One address of a name that answers will do."""
    port: int
    """The port's number."""
    groups: tuple[str, ...] = ("network",)

    def __post_init__(self) -> None:
        self.host = self.host.removeprefix("[").removesuffix("]")
        if not self.host or self.host.count(":") == 1 or any(c in self.host for c in "/ "):
            raise OptionError("host", "must be only a name or an address; the port has its own key")
        if not 0 < self.port < 65536:
            raise OptionError("port", "must be from 1 to 65535")

    async def run(self, host: Host) -> Finding:
        where = f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
        try:
            why = await sockets.find_connect_problem(host, self.host, self.port)
        except Hung:
            why = f"no answer within {self.timeout}"
        subject = f"tcp:{where}"
        if why:
            finding = failed(subject, "port-unreachable", f"cannot connect to {where}: {why}")
            return replace(finding, shared=not self._local)
        return passed(subject, f"{where} answers")

    @property
    def _local(self) -> bool:
        try:
            address = ipaddress.ip_address(self.host)
        except ValueError:
            node = os.uname().nodename.lower()
            return self.host.lower() in ("localhost", "localhost.localdomain", node, node.partition(".")[0])
        return address.is_loopback or address.is_unspecified
