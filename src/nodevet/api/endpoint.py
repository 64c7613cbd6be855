"""Where an agent listens, and how a client finds it."""

import contextlib
import os
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from msgspec import Struct

from nodevet.api import gate, last_good
from nodevet.api.pem_files import load_authority, load_certificate, why_unloadable
from nodevet.config import Document, decode
from nodevet.errors import BadInput

MAX_PATH = 107


@dataclass(frozen=True)
class Endpoint:
    """A Unix socket, or a host and port."""

    path: str = ""
    host: str = ""
    port: int = 0

    @classmethod
    def parse(cls, value: object) -> Self:
        text = os.fspath(value).strip() if isinstance(value, str | os.PathLike) else ""
        if (path := gate.socket_path(text)) and "://" not in path:
            if len(os.fsencode(path)) > MAX_PATH:
                raise BadInput(f"{path} is longer than the {MAX_PATH} bytes that a socket's path may have")
            return cls(os.path.expanduser(path))
        host, _, port = text.rpartition(":")
        if not host or "/" in host or not (port.isdecimal() and 0 < int(port) < 65536):
            raise BadInput(f"{value!r} is not an endpoint; write a socket's path, unix://PATH, IP:PORT or NAME:PORT")
        return cls(host=host.strip("[]"), port=int(port))

    def beside(self, file: Path | None) -> Self:
        """Resolves a relative path from the folder of the file that names it."""
        return self.parse(file.parent / self.path) if self.path and file else self

    def __str__(self) -> str:
        return self.path or (f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}")


class Tls(Struct, frozen=True):
    """Mutual TLS: our certificate and key, and the authority that signed the other side's."""

    ca: Path
    cert: Path
    key: Path
    operators: tuple[str, ...] = ()  # common names, or DNS names, of operators' certificates

    def context(self, *, server: bool, alpn: str = "h2") -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
        context.verify_mode = ssl.CERT_REQUIRED
        context.set_alpn_protocols([alpn])
        loading = str(self.ca)
        try:
            load_authority(context, self.ca)
            loading = f"{self.cert} with the key {self.key}"
            load_certificate(context, self.cert, self.key)
        except OSError as error:
            raise BadInput(f"cannot load {loading}: {why_unloadable(error)}") from None
        return context


def configured(document: Document) -> Endpoint | None:
    """Reads only `agent.endpoint`: a mistake elsewhere must not cut an operator off from the agent."""
    agent = document.table("agent")
    if (key := agent.find("endpoint")) is None:
        return None
    try:
        return Endpoint.parse(agent.values[key]).beside(agent.origins[key])
    except BadInput as error:
        raise agent.error(key, str(error)) from None


def discover(config: Path | None = None, *, trusted: bool = False) -> Endpoint:
    """Finds the agent: the one in `config`, else the user's, the system's, or that of the default configuration.

    If the files have a mistake, or no agent is where they say, it looks where the last good files said.
    """
    try:
        named = _named(config, trusted)
    except BadInput:
        if saved := _saved(config):
            return next(filter(listens, saved), saved[0])
        with contextlib.suppress(BadInput):
            document = Document.load_valid_lines(config, trusted=trusted)
            # A file that is not there may be a slip in --config, and says nothing of which agent is meant.
            guess = configured(document) or (_running() if config and os.path.lexists(config) else None)
            if guess and listens(guess):
                return guess
        raise
    return named if listens(named) else next(filter(listens, _saved(config)), named)


def _named(config: Path | None, trusted: bool) -> Endpoint:
    given = configured(Document.load(config, trusted=trusted)) if config else None
    return given or _running() or configured(Document.load(None, trusted=trusted)) or Endpoint(gate.SYSTEM_SOCKET)


def client_tls(config: Path | None) -> Tls | None:
    """Reads only the `[tls]` table."""
    document = last_good.document_for_client(config, "tls")
    return decode(document.table("tls"), Tls) if "tls" in document.values else None


def default_endpoint() -> Endpoint:
    return Endpoint(f"{gate.user_folder()}/agent.sock" if os.geteuid() else gate.SYSTEM_SOCKET)


def _saved(config: Path | None) -> list[Endpoint]:
    return [configured(document) or default_endpoint() for document in last_good.documents(config)]


def _running() -> Endpoint | None:
    return next(filter(listens, map(Endpoint, gate.default_sockets())), None)


def listens(endpoint: Endpoint) -> bool:
    """Whether something listens there. A TCP endpoint is not tried, and counts as listening."""
    try:
        if endpoint.path:
            gate.connect(endpoint.path, 1).close()
    except OSError:
        return False
    return True
