"""Makes an authority, the hub's and the nodes' certificates, and tokens. What exists already is kept."""

import contextlib
import hashlib
import ipaddress
import re
import secrets
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from nodevet.api.pem_files import tidy_pem
from nodevet.errors import BadInput
from nodevet.runtime.files import write_atomically
from nodevet.runtime.text import decode_text

LASTS = timedelta(days=3650)
_SINCE = datetime(1970, 1, 1, tzinfo=UTC)  # a node's clock may be wrong
_PEM = serialization.Encoding.PEM
_Key = ec.EllipticCurvePrivateKey


def digest(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


class Authority:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.made: list[Path] = []
        own = folder / "authority.pem"
        if not own.exists():
            if (folder / "ca.crt").exists():
                raise BadInput(f"{own} is missing, so nothing more can be signed; put it back, or use a new folder")
            self._key = ec.generate_private_key(ec.SECP256R1())
            self._name = _named(f"nodevet authority {secrets.token_hex(4)}")
            self._write(own, self._signed(self._name, self._key, None))
        pem = tidy_pem(own.read_bytes())
        try:
            key = serialization.load_pem_private_key(pem, None)
            certificate = x509.load_pem_x509_certificate(pem)
        except (ValueError, TypeError):
            key = None
        if not isinstance(key, _Key):
            raise BadInput(f"{own} is not a key and certificate as `nodevet hub credentials` writes them")
        self._key = key
        self._name = certificate.subject
        for path in (folder / "ca.crt", folder / "hub/ca.crt"):
            if not path.exists():
                self._write(path, certificate.public_bytes(_PEM), 0o644)

    def hub(self, names: Sequence[str]) -> None:
        """Makes the hub's certificate. It is always a new one, since the hub's names may have changed."""
        key, known = ec.generate_private_key(ec.SECP256R1()), x509.SubjectAlternativeName(map(_address, names))
        usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
        self._write(self.folder / "hub/hub.pem", self._signed(_named("nodevet hub"), key, usage, known))

    def node(self, name: str) -> None:
        if not (path := self.folder / f"nodes/{_plain(name, 253)}.pem").exists():
            key, known = ec.generate_private_key(ec.SECP256R1()), x509.SubjectAlternativeName([x509.DNSName(name)])
            usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])
            self._write(path, self._signed(_named(name[:64]), key, usage, known))

    def token(self, role: str, name: str) -> None:
        """Makes a token, and adds only its digest to the hub's list."""
        path, listing = self.folder / f"tokens/{_plain(name, 64)}.token", self.folder / "hub/tokens"
        lines = decode_text(listing.read_bytes(), "replace").splitlines() if listing.exists() else []
        kept = [line for line in lines if line.split()[1:2] != [name]]
        if not path.exists() or kept == lines:  # one that was revoked stays so
            self._write(path, f"{secrets.token_urlsafe(32)}\n".encode())
        kept.append(f"{role} {name} {digest(decode_text(path.read_bytes(), 'replace').strip())}")
        self._write(listing, "".join(f"{line}\n" for line in kept).encode())

    def _signed(
        self, name: x509.Name, key: _Key, usage: x509.ExtendedKeyUsage | None, *more: x509.ExtensionType
    ) -> bytes:
        """Returns a signed certificate and its key, in PEM. Without `usage`, it is the authority's own."""
        signs = usage is None
        builder = x509.CertificateBuilder(
            self._name, name, key.public_key(), x509.random_serial_number(), _SINCE, datetime.now(UTC) + LASTS
        )
        builder = builder.add_extension(x509.BasicConstraints(signs, 0 if signs else None), critical=True)
        builder = builder.add_extension(
            x509.KeyUsage(True, False, False, False, False, signs, signs, False, False), critical=True
        )
        ours = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        for extension in (x509.SubjectKeyIdentifier.from_public_key(key.public_key()), ours, usage, *more):
            builder = builder if extension is None else builder.add_extension(extension, critical=False)
        secret = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        return builder.sign(self._key, hashes.SHA256()).public_bytes(_PEM) + secret

    def _write(self, path: Path, data: bytes, mode: int = 0o600) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, data, mode, concurrent=True)
        self.made.append(path)


def _named(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _plain(name: str, longest: int) -> str:
    if not re.fullmatch(r"\w[\w.@-]*", name, re.ASCII) or len(name) > longest:
        raise BadInput(f"{name[:80]!r} is not a name: use up to {longest} letters, digits and . _ @ -")
    return name


def _address(name: str) -> x509.GeneralName:
    with contextlib.suppress(ValueError):
        return x509.IPAddress(ipaddress.ip_address(name))
    return x509.DNSName(_plain(name, 253))
