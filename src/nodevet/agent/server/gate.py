"""The agent's side of the job gates' one-line protocol, which `nodevet.api.gate` describes."""

import asyncio

from nodevet import policy
from nodevet.agent import callers
from nodevet.agent.core import Agent
from nodevet.api.gate import GREETING
from nodevet.errors import BadInput, NodevetError
from nodevet.model import one_line

MAX_REQUEST = 4096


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
        return bool(self._task)  # as from `echo ... | nc -U`, which still reads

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
        words = line.decode(errors="replace").split()
        if words[:2] != [GREETING.decode().strip(), "gate"]:
            raise BadInput("not a request that this agent knows")
        options = {
            key: [*filter(None, value.split(","))] for key, _, value in (word.partition("=") for word in words[2:])
        }
        for stranger in options.keys() - {"fresh", "group", "gpus"}:
            raise BadInput(f"this agent does not know the option {stranger[:64]!r}")
        verdict = self._agent.ledger.verdict
        if "fresh" in options or "group" in options:
            verdict = await self._agent.run_checks(callers.CURRENT.get(), groups=options.get("group", ()))
        obstacle = policy.obstacle(verdict, options.get("gpus"))
        return (1, f"{verdict.node} is {verdict.state}: {obstacle}") if obstacle else (0, verdict.state)
