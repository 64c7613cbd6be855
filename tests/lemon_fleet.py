"""A made-up month of a fleet, with planted lemons and with much that only looks like one."""

import itertools
import random
from datetime import UTC, datetime
from typing import NamedTuple

from nodevet.hub import history
from nodevet.hub.core import Hub
from nodevet.hub.lemons.tallies import count_events
from nodevet.hub.records import NODES, NodeRecord
from nodevet.hub.settings import HubOptions
from nodevet.hub.storage import Transaction, View
from nodevet.model import Event, EventType, Remedy, Severity, State, Verdict

DAY, DAYS = 86400, 28
NOW = datetime.now(UTC).replace(hour=23, minute=59, second=59, microsecond=0)
START = NOW.timestamp() - DAYS * DAY + 1
XIDS = (79, 79, 48, 74, 94, 95, 119, 120, 63, 64)
OTHERS = ("link-down", "disk-full", "pcie-width")


class Score(NamedTuple):
    planted: int
    listed: int
    found: int


class Month:
    """A sound node fails 0.2 times a month, some three times as often as others, and runs 4 jobs a day.

    3% are lemons: they fail 3 to 10 times a month, or kill 15% to 50% of their jobs and show no fault, or do half of
    each. Users fail 2% to 25% of their jobs. One in ten fails 90% wherever it runs, and everyone has bad days.
    """

    def __init__(self, seed, size):
        self.random = dice = random.Random(seed)
        self.nodes = [f"gpu{n:05}" for n in range(size)]
        self.lemons = dice.sample(self.nodes, max(3, size * 3 // 100))
        self.rates = {node: dice.uniform(0.1, 0.3) for node in self.nodes}
        self.kills = dict.fromkeys(self.nodes, 0.0)
        for node, (loud, quiet) in zip(self.lemons, itertools.cycle([(1, 0), (0, 1), (0.5, 0.5)])):
            self.rates[node] += loud * dice.uniform(3, 10)
            self.kills[node] = quiet * dice.uniform(0.15, 0.5)

    def events(self):
        yield from itertools.chain(self._faults(), self._crowds(), self._jobs(), self._odd_users())

    def _faults(self):
        for node, rate in self.rates.items():
            time = START
            while (time := time + self.random.expovariate(rate / (DAYS * DAY))) < NOW.timestamp() - 600:
                code = self.random.choice([*OTHERS, *(f"xid-{xid}" for xid in XIDS)])
                yield from self._failure(node, time, code)
                if code.startswith("xid-") and self.random.random() < 0.5:
                    yield node, _opened(time + 1, "xid-154")

    def _failure(self, node, time, code):
        yield node, _opened(time, code)
        if code.startswith("xid-"):
            yield node, _event(time + 300, type=EventType.ACTION, code="repair", remedy=Remedy.REBOOT)

    def _crowds(self):
        """The same tenth of the fleet has a bad file server, a check on trial, and a driver that misfires."""
        unlucky = self.nodes[: len(self.nodes) // 10]
        for _ in range(5):
            times = [START + self.random.uniform(0, DAYS * DAY - 1000) for _ in range(3)]
            for node in unlucky:
                yield node, _opened(times[0] + self.random.uniform(0, 60), "mount-hung", shared=True)
                yield node, _opened(times[1] + self.random.uniform(0, 60), "slow", observed=True)
                yield from self._failure(node, times[2] + self.random.uniform(0, 300), "xid-119")

    def _jobs(self):
        dice, users = self.random, max(10, len(self.nodes) // 10)
        for user in range(users):
            usual = 0.9 if user % 10 == 0 else dice.uniform(0.02, 0.25)
            home = dice.sample(self.nodes, 30)  # so some nodes get more than their share of a hopeless user
            for day in range(DAYS):
                rate = 0.9 if dice.random() < 0.05 else usual
                for _ in range(4 * len(self.nodes) // users):
                    node = dice.choice(home if dice.random() < 0.7 else self.nodes)
                    yield node, self._job(day, user, dice.random() < rate or dice.random() < self.kills[node])

    def _odd_users(self):
        dice = self.random
        for n in range(max(1, len(self.nodes) // 100)):
            only, favourite, victim = dice.sample(self.nodes, 3)
            for day, _ in itertools.product(range(DAYS), range(5)):
                yield only, self._job(day, f"hermit {n}", failed=True)
                yield favourite, self._job(day, f"debugger {n}", dice.random() < 0.8)
                yield dice.choice(self.nodes), self._job(day, f"debugger {n}", dice.random() < 0.1)
            day, user = dice.randrange(DAYS), dice.randrange(10)
            yield from ((victim, self._job(day, user, failed=True)) for _ in range(100))  # a broken array

    def _job(self, day, user, failed):
        return _event(START + (day + 0.5) * DAY, type=EventType.JOB, status=int(failed), user=f"uid {user}")

    def hub(self, folder, database=""):
        """One whose tallies have counted the month's events. It doesn't run."""
        hub, view = Hub(HubOptions(state_dir=folder, database=database)), View()
        hub.store.database.migrate()
        node = NodeRecord(verdict=Verdict(node="", state=State.HEALTHY), since=NOW)
        view.apply({NODES: dict.fromkeys(self.nodes, node)})
        events = self.events()
        while batch := list(itertools.islice(events, 50_000)):
            with hub.store.database.transaction() as connection:
                tx = Transaction(view, {}, connection, NOW)
                for name, event in batch:
                    history.add_event(tx, name, event)
                count_events(tx)
        return hub

    def score(self, folder):
        hub = self.hub(folder)
        with hub.store.database.transaction() as connection:
            listed = {lemon.node for lemon in hub.ranker.compute(connection, set(self.nodes), NOW).lemons}
        hub.store.database.close()
        return Score(len(self.lemons), len(listed), len(listed.intersection(self.lemons)))


def _event(time, **fields):
    return Event(time=datetime.fromtimestamp(time, UTC), message="", **fields)


def _opened(time, code, **fields):
    return _event(time, type=EventType.OPENED, check="probe", code=code, severity=Severity.CRITICAL, **fields)
