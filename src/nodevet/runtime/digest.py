"""SHA-256 for the agent, which only hashes a few short names."""

# Importing `hashlib` would add 0.7 MiB of OpenSSL to the idle agent. Like `random`, this prefers CPython's own module.
try:
    from _sha2 import sha256  # type: ignore[import-not-found]
except ImportError:
    try:
        from _sha256 import sha256  # type: ignore[import-not-found]  # its name in Python 3.11
    except ImportError:  # a FIPS build has neither
        from hashlib import sha256


def sha256_hex(data: bytes) -> str:
    return str(sha256(data).hexdigest())
