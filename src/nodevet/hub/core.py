"""One hub: its parts, and the commands that an operator may give it."""

import asyncio
import secrets
from functools import partial

from nodevet.api.fleet import OperatorRequest, Receipt, Verb
from nodevet.config.hosts import fold
from nodevet.hub import brake, cap, cliques, history, idle_tests, incidents, job_counts, nodes, orders, parts, status
from nodevet.hub.heartbeats import HeartbeatMonitor
from nodevet.hub.lemons.ranker import Ranker
from nodevet.hub.lemons.tallies import count_events
from nodevet.hub.measurements import FleetMeasurements
from nodevet.hub.outage import OutageBuffer
from nodevet.hub.records import NODES, ORDERS
from nodevet.hub.report import downtime
from nodevet.hub.settings import HubOptions
from nodevet.hub.storage import Database, HubStore, Transaction
from nodevet.hub.storage.replica import Step
from nodevet.model import JobCountState, one_line

COMMANDS = (*Verb, "pause", "resume", "agree", "forget")
LONGEST_WAIT = 300.0  # seconds


class Hub:
    def __init__(self, options: HubOptions) -> None:
        self.id = secrets.token_hex(6)
        self.options = options
        find_incidents = partial(incidents.update_incidents, options=options)
        last_steps: tuple[Step, ...] = cap.CapKeeper(options).update, find_incidents
        last_steps += cliques.remember_cliques, idle_tests.follow_holds, count_events
        last_steps += parts.follow_parts, downtime.record_downtime
        self.store = HubStore(Database(options.database, options.state_dir), last_steps)
        self.store.first_steps.append(history.record_loss)
        self.outage = OutageBuffer(self.store)
        self.view = self.outage.shown
        self.heartbeats = HeartbeatMonitor(self.store, self.outage, self.id, options.silent_after)
        self.ranker = Ranker(self.store, options)
        self.measurements = FleetMeasurements(self.store)

    async def command(self, verb: str, command: OperatorRequest, by: str) -> Receipt:
        if verb in tuple(Verb):
            return await self._order(Verb(verb), command, by)
        reason = one_line(command.reason)

        def step(tx: Transaction) -> str:
            if verb == "agree":
                return incidents.agree(tx, command.incident, by, reason)
            if verb == "forget":
                nodes.forget(tx, names := status.select(tx, command.hosts), by, reason)
                return f"forgot {fold(names)}; a node whose agent still runs will come back"
            return (brake.pause if verb == "pause" else brake.resume)(tx, by, reason)

        return Receipt(message=await self.store.change(step))

    async def _order(self, verb: Verb, command: OperatorRequest, by: str) -> Receipt:
        def step(tx: Transaction) -> tuple[list[str], str]:
            names = status.select(tx, command.hosts)
            return names, orders.queue_order(tx, verb, names, command, by)

        names, order = await self.store.change(step)
        ending, loop = verb is Verb.MAINTENANCE and not command.seconds, asyncio.get_running_loop()
        beginning = verb is Verb.MAINTENANCE and not ending

        def awaited(name: str) -> bool:
            if not (node := self.view[NODES].get(name)) or node.silent:
                return False
            unanswered = any(each.id == order and each.changed is None for each in self.view[ORDERS].get(name, ()))
            jobs = job_counts.find_job_count(self.view, name, self.store.now()) if beginning else None
            uncounted = bool(jobs and jobs.state is JobCountState.COUNTING)
            return unanswered or uncounted or (ending and node.verdict.starting)

        deadline = loop.time() + min(command.wait, LONGEST_WAIT)
        while any(map(awaited, names)) and loop.time() < deadline:
            await asyncio.sleep(0.1)
        receipt = orders.make_receipt(self.view, order, names, self.store.now())
        return orders.add_job_counts(self.view, receipt, names, self.store.now()) if beginning else receipt
