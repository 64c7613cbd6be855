"""Debian's PostgreSQL, with no network, as the user nobody."""

import itertools
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg
import pytest
from agents import until
from peers.programs import PEERS

_AS_NOBODY = "setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "--pdeathsig=KILL"


class Postgres:
    def __init__(self):
        if os.geteuid() or not (found := sorted(PEERS.glob("postgresql/usr/lib/postgresql/*/bin"))):
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs root; run tests/peers/install")
        self.folder = Path(tempfile.mkdtemp(prefix="nv-pg", dir="/tmp"))
        os.chown(self.folder, 65534, 65534)
        # A copy, since the user nobody may be unable to reach the checkout.
        shutil.copytree(PEERS / "postgresql/usr", self.folder / "usr", symlinks=True, ignore=lambda *_: ["bitcode"])
        self._bin, self._numbers = self.folder / found[-1].relative_to(PEERS / "postgresql"), itertools.count()

    def __enter__(self):
        init = self._bin / "initdb", "--no-sync", "--auth=trust", "--username=nodevet", "--encoding=UTF8", "--no-locale"
        subprocess.run([*_AS_NOBODY, *init, self.folder / "data"], check=True, capture_output=True, cwd="/")
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def start(self):
        server = self._bin / "postgres", "-D", self.folder / "data", "-k", self.folder, "-h", "", "--jit=off"
        server += ("--fsync=off",)  # a busy disk would look like a database that is down
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(["unshare", "--net", "--ipc", *_AS_NOBODY, *server], stderr=log, cwd="/")
        until(self._answers, "PostgreSQL to answer")

    def stop(self):
        self.process.send_signal(signal.SIGINT)
        self.process.wait(30)

    def new_database(self):
        """Its URL."""
        name = f"fleet{next(self._numbers)}"
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self._url(name)

    def _url(self, name):
        return f"postgresql://nodevet@/{name}?host={self.folder}"

    def _answers(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        try:
            psycopg.connect(self._url("postgres")).close()
        except psycopg.OperationalError:
            return False
        return True
