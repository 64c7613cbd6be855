"""The node on which a page's commands run: root's shell on `gpu017`, with nodevet's default paths."""

import contextlib
import functools
import os
import pty
import select
import subprocess
import sys
import time
from pathlib import Path

from agents import toml, until
from gpu.standin import StandIn
from machine import Machine
from manual.patient import PATIENCE, Agent, Hub

from nodevet.api.client import Client
from nodevet.api.endpoint import Endpoint
from nodevet.api.gate import SYSTEM_SOCKET
from nodevet.api.hub_access import SYSTEM_SOCKET as HUB_SOCKET
from nodevet.api.hub_access import FleetOptions
from nodevet.api.hub_client import HubClient
from nodevet.errors import NoAnswer

NAME = "gpu017"
HOME = Path("/srv")
HIDDEN = Path("/run/manual")


class Node:
    """What the functions in `steps/` work on. It must be made inside the namespaces of `run.py`."""

    def __init__(self):
        self.stack = contextlib.ExitStack()
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        env = {"PATH": path, "HOME": str(HOME), "USER": "root", "LANG": "C.UTF-8", "TZ": "UTC"}
        env |= {"TERM": "dumb", "COLUMNS": "400", "LINES": "50"}  # no colours, and no line is wrapped
        os.environ.clear()
        os.environ.update(env)
        os.chdir(HOME)
        self._shell = subprocess.Popen(["bash"], stdin=subprocess.PIPE, text=True)

    def type(self, command):
        """Runs a command in the page's one shell, and returns what it printed on a terminal. `$?` carries over."""
        screen, terminal = pty.openpty()  # never closed, as a command in the background may go on writing
        script = f'{{ {command}\ns=$?; printf "\\0"; }} >{os.ttyname(terminal)} 2>&1 </dev/null; (exit "$s")\n'
        self._shell.stdin.write(script)
        self._shell.stdin.flush()
        printed, deadline = b"", time.monotonic() + PATIENCE
        while b"\0" not in printed:
            assert time.monotonic() < deadline, f"`{command}` does not end, after printing {printed}"
            if select.select([screen], [], [], 1)[0]:
                printed += os.read(screen, 65536)
            else:
                assert self._shell.poll() is None, f"`{command}` ended the shell, after printing {printed}"
        return printed.partition(b"\0")[0].decode().replace("\r\n", "\n")

    def becomes(self, state):
        """Waits for an agent that the page's own commands have started."""

        def arrived():
            with contextlib.suppress(NoAnswer), Client(SYSTEM_SOCKET) as client:
                return client.verdict().state == state

        until(arrived, f"the state {state}")

    def logs(self):
        """The end of each log, for whoever looks into a failure."""
        files = sorted([*HIDDEN.glob("*/*.log"), *HOME.glob("*.log")])
        return "".join(f"--- {file}:\n{file.read_text(errors='replace')[-3000:]}" for file in files)

    def folder(self, name):
        """One that the page's commands don't see by chance."""
        (HIDDEN / name).mkdir(parents=True, exist_ok=True)
        return HIDDEN / name

    @functools.cached_property
    def machine(self):
        """A made-up /proc and /sys, so that the output is the same everywhere."""
        return Machine(self.folder("host"))

    @functools.cached_property
    def gpus(self):
        """Eight stand-in GPUs, which all later commands and agents see."""
        nvml = StandIn(self.folder("nvml"))
        os.environ.update(nvml.env)
        self.type(f"export LD_LIBRARY_PATH={nvml.folder}")
        return nvml

    @functools.cached_property
    def agent(self):
        """The node's own agent, not yet started. It reads `machine`, and also the page's files in conf.d."""
        agent = Agent(self.folder("agent"))
        agent.socket, agent.state_dir = Path(SYSTEM_SOCKET), Path("/var/lib/nodevet")
        agent.config, agent.client = Path("/etc/nodevet/nodevet.toml"), Client(SYSTEM_SOCKET)
        agent.options = {"root": self.machine.root, "default_checks": False, "boot_grace": "0s"}
        agent.options["volatile_state"] = False
        return self.stack.enter_context(contextlib.closing(agent))

    @functools.cached_property
    def hub(self):
        """A hub on the socket where `nodevet fleet` looks first, not yet started."""
        hub = Hub(self.folder("hub"))
        hub.socket = hub.options["endpoint"] = Path(HUB_SOCKET)
        hub.client = HubClient(FleetOptions(endpoint=(Endpoint(HUB_SOCKET),)), timeout=PATIENCE)
        return self.stack.enter_context(contextlib.closing(hub))

    def other_agent(self, name):
        """The agent of another node, not yet started."""
        agent = Agent(self.folder(name))
        agent.options |= {"node": name, "root": Machine(self.folder(f"{name}/host")).root, "volatile_state": False}
        return self.stack.enter_context(contextlib.closing(agent))

    def save(self, path, content):
        """Writes a file from text or from TOML tables. One that begins with `#!` is made executable."""
        file, text = HOME / path, content if isinstance(content, str) else toml(content)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        file.chmod(0o755 if text.startswith("#!") else 0o644)
