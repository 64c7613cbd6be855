"""One node's part in a test of its allocation."""

import asyncio
import socket
from collections.abc import Coroutine
from concurrent.futures import CancelledError
from typing import Any, TypeVar

import msgspec

from nodevet.agent.runner import select_tests
from nodevet.checks.active.gpus import find_gpus
from nodevet.checks.perftest import Perftest
from nodevet.checks.perftest.ports import find_ports
from nodevet.checks.pytorch.interpreter import NOT_FOUND, find_interpreter
from nodevet.checks.pytorch.options import PyTorchOptions, PyTorchPart
from nodevet.errors import reason_of
from nodevet.host import Host, Hung, Unreadable, hardware
from nodevet.host.workload import TERM_GRACE
from nodevet.jobs.testing.ends import AllReduceEnd, LinkEnd, RdmaEnd
from nodevet.jobs.testing.orders import (
    CheckSettings,
    FindLinks,
    Finish,
    Meet,
    Order,
    OrderReply,
    PairLink,
    Prepare,
    TestAgain,
    TestAlone,
)
from nodevet.jobs.testing.own_tests import choose_tests, load_settings, run_own_tests
from nodevet.model import Outcome, Subject, Untested, one_line
from nodevet.runtime.threads import start_thread

LOOK_WITHIN = 120.0  # seconds to find a test's tools and devices
T = TypeVar("T")


class NodeTester:
    """Carries out orders on an event loop of its own, which keeps the probe between them."""

    def __init__(self, node: str, config: str | None) -> None:
        self._node = node
        self._config = config
        self._host: Host | None = None
        self._ends: dict[PairLink, LinkEnd] = {}
        self._untested: list[Untested] = []
        self._notes: list[str] = []
        self._loop = asyncio.new_event_loop()
        start_thread(self._serve)

    def answer(self, order: msgspec.Raw) -> msgspec.Raw:
        """Blocks until the order is done. Raises `BadInput` for a mistake in the configuration or in a test's name."""
        try:
            reply = self._wait(self._carry_out(msgspec.json.decode(order, type=Order)))
        except (Unreadable, Hung, CancelledError) as error:
            reply = OrderReply(broke=one_line(str(error)) or "it gave no answer in time")
        return msgspec.Raw(msgspec.json.encode(reply))

    def close(self) -> None:
        """Ends whatever runs, with SIGTERM first."""
        self._wait(self._cancel())
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _serve(self) -> None:
        self._loop.run_forever()
        self._loop.close()

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _cancel(self) -> None:
        if tasks := [task for task in asyncio.all_tasks() if task is not asyncio.current_task() and task.cancel()]:
            await asyncio.wait(tasks, timeout=TERM_GRACE + 1)
        await self._finish()

    async def _carry_out(self, order: Order) -> OrderReply:
        node = self._node
        match order:
            case CheckSettings(names):
                choose_tests(load_settings(self._config), names)
            case TestAlone():
                return await run_own_tests(node, self._config, order)
            case TestAgain(by_node) if node in by_node:
                return await run_own_tests(node, self._config, by_node[node])
            case FindLinks():
                await self._find_links(order)
                return OrderReply(links=tuple(self._ends), untested=tuple(self._untested), notes=tuple(self._notes))
            case Prepare(link, nodes) if node in nodes:
                return OrderReply(host=socket.gethostname(), port=await self._end_of(link).prepare())
            case Meet(link, groups):
                for group in (group for group in groups if node in group.nodes):
                    return OrderReply(result=await self._end_of(link).meet(group, group.nodes.index(node)))
            case Finish():
                await self._finish()
        return OrderReply()

    def _end_of(self, link: PairLink) -> LinkEnd:
        if link not in self._ends:
            raise Unreadable("the node's guard was killed during the test")
        return self._ends[link]

    async def _find_links(self, order: FindLinks) -> None:
        loaded = load_settings(self._config)
        self._host = host = Host(loaded.agent.root, driver_root=loaded.agent.driver_root)
        host.term_grace = TERM_GRACE
        for name in select_tests(loaded.checks, order.names) if order.names else loaded.checks:
            try:
                match check := loaded.checks[name]:
                    case PyTorchOptions() if not check.run_only or PyTorchPart.ALL_REDUCE in check.run_only:
                        await self._offer_all_reduce(name, check, host.within(LOOK_WITHIN), order.brief)
                    case Perftest():
                        await self._offer_ports(name, check, host)
            except (Unreadable, Hung, OSError) as error:
                self._leave_out(name, reason_of(error) or "it gave no answer in time", Outcome.UNKNOWN)
        if not (self._ends or self._untested or order.names):
            self._leave_out("pairs", "the tests `pytorch` and `perftest` are turned off, or have nothing to pair")

    async def _offer_all_reduce(self, name: str, check: PyTorchOptions, host: Host, brief: bool) -> None:
        if not (interpreter := await find_interpreter(check, host)):
            self._leave_out(name, NOT_FOUND)
            return
        own = [] if check.cpus else list(await find_gpus(host))
        if any(gpu.partitioned for gpu in own):
            self._leave_out(name, "NCCL can't use a part of a GPU")
            return
        for gpu in (gpu for gpu in own if gpu.pids):
            raise Unreadable(f"process {gpu.pids[0]} is using {gpu.subject}, and no test runs over a job")
        end = await AllReduceEnd.start(name, check, interpreter, own, hardware.describe(host, ()), brief)
        if replaced := self._ends.get(end.link):
            await replaced.close()
        self._ends[end.link] = end
        if own and not end.gpus:
            self._notes.append("PyTorch can't use the GPUs, so the pairs ran on CPUs")

    async def _offer_ports(self, name: str, check: Perftest, host: Host) -> None:
        plan = await find_ports(check, host.within(LOOK_WITHIN))
        self._ends |= {end.link: end for end in (RdmaEnd(name, host, port) for port in plan.ports)}
        for finding in plan.untested:
            self._leave_out(name, finding.message, finding.outcome, finding.subject)

    def _leave_out(self, check: str, why: str, outcome: Outcome = Outcome.SKIP, subject: str = Subject.NODE) -> None:
        reason = one_line(f"in pairs: {why}")
        self._untested.append(Untested(node=self._node, check=check, subject=subject, outcome=outcome, reason=reason))

    async def _finish(self) -> None:
        while self._ends:
            await self._ends.popitem()[1].close()
        if self._host:
            self._host.close()
            self._host = None
