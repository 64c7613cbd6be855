"""The guard with a user's script, or one that ends the job as soon as a fault opens."""

import asyncio
import os
import sys
import threading
from pathlib import Path

from msgspec.structs import replace

from nodevet import policy
from nodevet.agent import settings, store
from nodevet.agent.once import check_in_place_of_agent, check_once
from nodevet.agent.runner import select
from nodevet.api import gate
from nodevet.api.gate import NODE_AT_FAULT
from nodevet.errors import BadInput, NoAnswer
from nodevet.jobs import environment
from nodevet.jobs.command import JobProcess
from nodevet.jobs.local import HealthCheck
from nodevet.jobs.run import CANNOT_TELL, FRESH, Guard
from nodevet.model import Outcome, State, Verdict
from nodevet.runtime import process_tree

AT_FAULT = "the node is at fault: "
RECONNECT = 1.0


class FullGuard(Guard):
    def __init__(
        self,
        sockets: list[str],
        gpus: str | None,
        max_requeues: int,
        *,
        config: Path | None,
        script: HealthCheck | None,
        kill: bool,
        every: float,
        grace: float,
    ) -> None:
        super().__init__(sockets, gpus, max_requeues)
        self._config, self._script, self._kill, self._every, self._grace = config, script, kill, every, grace
        self._over = threading.Event()
        self._ending = threading.Lock()
        self._ended_for = ""

    def obstacle(self) -> str:
        if (obstacle := super().obstacle()) or not self._script:
            return obstacle
        verdict = asyncio.run(self._script.run())
        if doubt := _doubt(verdict):
            sys.stderr.write(f"nodevet: {doubt}; starting all the same\n")
        return policy.obstacle(verdict)

    def wait(self, command: JobProcess) -> tuple[int, str]:
        if self._kill and command.pid:
            process_tree.adopt_orphans()
            for watch in (self._watch_agent, self._watch_script):
                threading.Thread(target=watch, daemon=True).start()
        status = command.wait()
        self._over.set()
        with self._ending:  # the rest of its processes may still be going
            return status, self._ended_for

    def _watch_agent(self) -> None:
        while not self._over.is_set():
            status, sentence = gate.ask_first(self.sockets, ["wait", *self.gpus], None) or (3, "")
            if status == NODE_AT_FAULT:
                return self._end(sentence)
            self._over.wait(RECONNECT)
        return None

    def _watch_script(self) -> None:
        while self._script and not self._over.wait(self._every):
            if obstacle := asyncio.run(self._script.obstacle()):
                return self._end(AT_FAULT + obstacle)
        return None

    def _end(self, why: str) -> None:
        with self._ending:
            if not self._over.is_set() and not self._ended_for:
                self._ended_for = why
                process_tree.end_descendants(self._grace)

    def scripts_blame(self) -> str:
        obstacle = policy.obstacle(asyncio.run(self._script.run())) if self._script else ""
        return obstacle and AT_FAULT + obstacle

    def own_blame(self, agents: tuple[bool, str] | None) -> tuple[bool, str]:
        if not self._script:
            return agents or blame_alone(self._config)
        if not agents and self.met:
            agents = blame_alone(self._config)
        if agents and agents[0]:
            return agents
        verdict = asyncio.run(self._script.run())
        if obstacle := policy.obstacle(verdict):
            return True, AT_FAULT + obstacle
        if doubt := _doubt(verdict):
            return False, CANNOT_TELL + doubt
        return agents or (False, f"the node is not at fault: {self._script.name} passes")


def blame_alone(config: Path | None) -> tuple[bool, str]:
    """With no agent, only what is still wrong can be seen."""
    try:
        loaded = settings.load(config, parts=None)
    except BadInput as error:
        return False, f"{CANNOT_TELL}no agent runs, and {error}"
    visible = environment.variable("CUDA_VISIBLE_DEVICES")
    gpus = None if visible is None else [*filter(None, visible.split(","))]
    stored, obstacle = _with_store(loaded), ""
    if stored:
        obstacle = policy.obstacle(replace(stored, state=State.UNHEALTHY, waiting_for=(), maintenance=None), gpus)
    if not obstacle and (not stored or stored.waiting_for or stored.maintenance):  # these hide a failing check
        quick = {name: loaded.checks[name] for name in select(loaded.checks)}
        obstacle = policy.obstacle(asyncio.run(check_once(loaded.agent, quick)), gpus)
    if obstacle:
        return True, AT_FAULT + obstacle
    return False, f"{CANNOT_TELL}its checks find no critical fault now, but no agent watched the run"


def _with_store(loaded: settings.Settings) -> Verdict | None:
    """A stopped agent's store has its open faults, its silences, and what it saw before, such as a GPU's links."""
    if not os.access(loaded.agent.state_dir / store.FILE, os.R_OK):
        return None
    try:
        return asyncio.run(check_in_place_of_agent(loaded, FRESH))
    except NoAnswer:
        return None


def _doubt(verdict: Verdict) -> str:
    return next((check.message for check in verdict.checks if check.outcome is Outcome.UNKNOWN), "")
