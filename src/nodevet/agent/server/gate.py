"""The agent's side of the job gates' one-line protocol, which `nodevet.api.gate` describes."""

import asyncio
import re
import time
from datetime import UTC, datetime

from nodevet import policy
from nodevet.agent.core import Agent
from nodevet.api import privacy
from nodevet.api.gate import GREETING, NODE_AT_FAULT
from nodevet.api.serving import callers
from nodevet.errors import BadInput, NoAnswer, NodevetError
from nodevet.model import DEEP, Culprit, one_line
from nodevet.policy.lifecycle import CLOCK_STEP

MAX_REQUEST = 4096
Options = dict[str, str]
_OPTIONS = {"fresh", "group", "within", "gpus", "node_gpus", "since", "job", "status", "uid"}


class GateProtocol(asyncio.Protocol):
    def __init__(self, agent: Agent) -> None:
        self.calls = 0
        self._agent = agent
        self._request = b""
        self._task: asyncio.Task[None] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        if not self._task:
            self._request += data
            if b"\n" in data or len(self._request) > MAX_REQUEST:
                self.calls, self._task = 1, asyncio.create_task(self._answer())

    def eof_received(self) -> bool:
        # It may still be reading, as after `echo ... | nc -U`; but a wait would then hold its place for ever.
        return bool(self._task) and b" wait" not in self._request

    def connection_lost(self, exc: Exception | None) -> None:
        if self._task:
            self._task.cancel()

    async def _answer(self) -> None:
        try:
            status, sentence = await self._decide(self._request.partition(b"\n")[0])
        except NodevetError as error:
            status, sentence = error.exit_status, str(error)
        self._transport.write(f"{status} {one_line(sentence, 1000)}\n".encode())
        self._transport.close()

    async def _decide(self, line: bytes) -> tuple[int, str]:
        if len(line) > MAX_REQUEST:
            raise BadInput(f"a request may have at most {MAX_REQUEST} bytes")
        greeting, verb, *words = [*line.decode(errors="replace").split(), "", ""]
        handlers = {"gate": self._gate, "blame": self._blame, "wait": self._wait, "job": self._job}
        if greeting != GREETING.decode().strip() or verb not in handlers:
            raise BadInput("not a request that this agent knows")
        options = {key: value for key, _, value in (word.partition("=") for word in words if word)}
        for stranger in options.keys() - _OPTIONS:
            raise BadInput(f"this agent does not know the option {stranger[:64]!r}")
        if "fresh" in options or "group" in options:
            within = _number(options, "within") if "within" in options else None
            epoch = _epoch()
            await self._agent.run_checks(callers.CURRENT.get(), groups=_listed(options.get("group", "")), within=within)
            if "since" in options and abs(step := _epoch() - epoch) > CLOCK_STEP.total_seconds():
                options["since"] = f"{max(0, _number(options, 'since') + step):.3f}"
        else:
            if verb == "blame":
                await self._agent.pace(callers.CURRENT.get())
            await self._agent.current_verdict(self._gpus(options))
        return await handlers[verb](options)

    async def _gate(self, options: Options) -> tuple[int, str]:
        verdict = self._agent.ledger.verdict
        if not callers.CURRENT.get().operator:
            verdict = privacy.public_verdict(verdict)
        if obstacle := policy.obstacle(verdict, self._gpus(options)):
            return 1, f"{verdict.node} is {verdict.state}: {obstacle}"
        if DEEP in _listed(options.get("group", "").lower()) and (doubt := policy.untested(verdict)):
            raise NoAnswer(doubt)
        return 0, verdict.state

    async def _blame(self, options: Options) -> tuple[int, str]:
        since = datetime.fromtimestamp(_number(options, "since"), UTC)
        answer = await self._agent.jobs.blame(callers.CURRENT.get(), since, None, self._gpus(options))
        if "status" in options:
            await self._job(options, answer.culprit)
        return NODE_AT_FAULT if answer.faults else 0, answer.sentence

    async def _wait(self, options: Options) -> tuple[int, str]:
        """Answers once a fault hits the job. A shared one never disrupts it."""
        async for verdict in self._agent.ledger.verdicts():
            if hits := policy.disruptions(verdict, self._gpus(options)):
                break
        return NODE_AT_FAULT, f"the node is at fault: {hits[0].check}: {hits[0].message}"

    async def _job(self, options: Options, culprit: Culprit | None = None) -> tuple[int, str]:
        status = int(min(_number(options, "status"), 65535))
        uid = int(_number(options, "uid")) if "uid" in options else None
        await self._agent.jobs.record(callers.CURRENT.get(), options.get("job", ""), status, culprit, uid)
        return 0, "noted"

    def _gpus(self, options: Options) -> list[str] | None:
        key = "node_gpus" if "node_gpus" in options and not self._agent.ledger.plan.confined else "gpus"
        return _listed(options[key]) if key in options else None


def _epoch() -> float:
    """It moves when the wall clock is set."""
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)


def _listed(text: str) -> list[str]:
    return [*filter(None, text.split(","))]


def _number(options: Options, key: str) -> float:
    if not re.fullmatch(r"[0-9]{1,10}(\.[0-9]{1,9})?", options.get(key, "")):
        raise BadInput(f"{key} must be a number")
    return float(options[key])
