"""Where an agent listens, and how a client finds it."""

import os
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from msgspec import Struct

from nodevet.api import gate
from nodevet.config import Document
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
        """A relative path starts at the folder of the file that names it."""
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
        culprit = str(self.ca)
        try:
            context.load_verify_locations(self.ca)
            culprit = f"{self.cert} with the key {self.key}"
            context.load_cert_chain(self.cert, self.key, password=b"")  # never prompt
        except OSError as error:
            raise BadInput(f"cannot load {culprit}: {why_unloadable(error)}") from None
        return context


def why_unloadable(error: OSError) -> str:
    """Of a certificate or a key. OpenSSL's own words would help nobody."""
    return "not in PEM, encrypted, or not a pair" if isinstance(error, ssl.SSLError) else str(error.strerror)


def configured(document: Document) -> Endpoint | None:
    """`agent.endpoint`, read alone: a mistake elsewhere must not cut an operator off from the agent."""
    agent = document.table("agent")
    if (key := agent.find("endpoint")) is None:
        return None
    try:
        return Endpoint.parse(agent.values[key]).beside(agent.origins[key])
    except BadInput as error:
        raise agent.error(key, str(error)) from None


def discover(config: Path | None = None) -> Endpoint:
    """The endpoint in `config`; else the user's agent, the system's, or the one in the default configuration."""
    if config and (endpoint := configured(Document.load(config, trusted=False))):
        return endpoint
    for path in gate.default_sockets():
        try:
            gate.connect(path, 1).close()
            return Endpoint(path)
        except OSError:
            continue
    return configured(Document.load(None, trusted=False)) or Endpoint(gate.SYSTEM_SOCKET)
