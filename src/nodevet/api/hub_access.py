"""The `[fleet]` table: where the hub is, and how to prove who we are. Agents and people use the same keys."""

import contextlib
import os
import re
import ssl
from pathlib import Path

from msgspec import Struct, field
from msgspec.structs import replace

from nodevet.api import gate
from nodevet.api.endpoint import Endpoint
from nodevet.api.pem_files import load_certificate, tidy_copy, why_unloadable
from nodevet.config import Document, Duration, OptionError, Table, decode
from nodevet.errors import BadInput
from nodevet.runtime.text import decode_text

SYSTEM_SOCKET = "/run/nodevet/hub.sock"


def own_socket() -> Endpoint:
    return Endpoint(f"{gate.user_folder()}/hub.sock" if os.geteuid() else SYSTEM_SOCKET)


def _nearest() -> tuple[Endpoint, ...]:
    """The user's hub, unless there is only the system's."""
    own = own_socket()
    if gate.is_private(gate.user_folder()) and (os.path.exists(own.path) or not os.path.exists(SYSTEM_SOCKET)):
        return (own,)
    return (Endpoint(SYSTEM_SOCKET),)


class FleetOptions(Struct, frozen=True, kw_only=True):
    endpoint: tuple[Endpoint, ...] = field(default_factory=_nearest)
    heartbeat: Duration = Duration(10)
    ca: Path | None = None
    cert: Path | None = None
    key: Path | None = None
    token_file: Path | None = None

    def __post_init__(self) -> None:
        if not self.endpoint:
            raise OptionError("endpoint", "must name at least one hub")
        if self.heartbeat < 0.05:
            raise OptionError("heartbeat", "must be at least 0.05s")

    def context(self, alpn: str, node: str = "") -> ssl.SSLContext:
        """Makes a client's TLS context. If `ca` is not set, it trusts the system's authorities."""
        loading: object = self.ca
        try:
            with tidy_copy(self.ca) if self.ca else contextlib.nullcontext() as ca:
                context = ssl.create_default_context(cafile=ca)
            context.set_alpn_protocols([alpn])
            if self.cert:
                cert, key = (str(path or self.cert).replace("{node}", node.lower()) for path in (self.cert, self.key))
                loading = cert if cert == key else f"{cert} with the key {key}"
                load_certificate(context, Path(cert), Path(key))
        except OSError as error:
            raise BadInput(f"cannot load {loading}: {why_unloadable(error)}") from None
        return context

    def headers(self) -> dict[str, str]:
        if not self.token_file:
            return {}
        try:
            with self.token_file.open("rb") as file:
                token = decode_text(file.read(1024), "replace").strip()
        except OSError as error:
            raise BadInput(f"cannot read the token in {self.token_file}: {error.strerror}") from None
        if not re.fullmatch(r"[\w.~+/=-]{16,256}", token, re.ASCII):
            raise BadInput(f"{self.token_file} does not hold one token")
        return {"authorization": f"Bearer {token}"}


def read_options(table: Table) -> FleetOptions:
    options, file = decode(table, FleetOptions), table.origins.get(table.find("endpoint") or "")
    return replace(options, endpoint=tuple(each.beside(file) for each in options.endpoint))


def discover(
    config: Path | None = None, endpoint: Endpoint | None = None, ca: Path | None = None, token_file: Path | None = None
) -> FleetOptions:
    """Finds the hub for a command: the arguments, else `[fleet]`, else `hub.endpoint`, else a hub on this host."""
    document = Document.load(config, trusted=False) if config or not (endpoint and endpoint.path) else Document()
    options, hub = read_options(document.table("fleet")), document.table("hub")
    if not endpoint and (key := hub.find("endpoint")) and not document.table("fleet").find("endpoint"):
        endpoint = Endpoint.parse(hub.values[key]).beside(hub.origins[key])
    hubs = (endpoint,) if endpoint else options.endpoint
    return replace(options, endpoint=hubs, ca=ca or options.ca, token_file=token_file or options.token_file, cert=None)
