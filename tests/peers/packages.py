"""Builds the system's packages from the checkout."""

import os
import subprocess
import sys
from pathlib import Path

from peers.programs import CHECKOUT, program


def build_package(kind, folder, *options, umask=0o022):
    """`kind` is "deb" or "rpm". The Debian package is not compressed, which saves a minute."""
    program({"deb": "dpkg-deb", "rpm": "rpmbuild"}[kind])
    command = sys.executable, "-B", CHECKOUT / "packaging/build.py", kind, "--output", folder, *options
    env = {**os.environ, "DPKG_DEB_COMPRESSOR_TYPE": "none"}
    return Path(subprocess.check_output(command, env=env, umask=umask, text=True).strip()).resolve()
