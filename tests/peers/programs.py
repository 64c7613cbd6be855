"""Finds what `install` has installed."""

import shutil
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[2]
PEERS = CHECKOUT / ".peers"


def program(name):
    """A path under .peers/, or a name on the PATH. Skips the test if it is missing."""
    if not (found := shutil.which(PEERS / name if "/" in name else name)):
        pytest.skip(f"{name} is not installed; run tests/peers/install")
    return found
