"""The report's sums for random histories, against a count of each second of what the nodes really did."""

import os
import random
import statistics
from collections import Counter

import pytest
from histories import GPUS, HOUR, action, at, healthy_record, lasting, of_fault, report, row, write

from nodevet.hub.storage import Database, tables

SECONDS, NODES = 400, 30
SEED = int(os.environ.get("SEED", "11"))
FAULTS = {  # by cause and device
    ("xid-79", None): {"code": "xid-79"},
    ("xid-48", GPUS[1]): {"code": "xid-48", "subject": GPUS[1], "scope": "device"},
    ("xid-48", GPUS[2]): {"code": "xid-48", "subject": GPUS[2], "scope": "device"},
    ("gpu hot", GPUS[2]): {"code": "hot", "check": "gpu", "subject": GPUS[2], "scope": "device"},
    ("scratch hung", None): {"code": "hung", "check": "scratch", "subject": "node"},
}


class MadeUpNode:
    """Does something at random in some seconds, tells of it as an agent and a hub would, and notes each second."""

    def __init__(self, name, rng):
        self.name, self.rng, self.rows = name, rng, []
        self.faults, self.stopping, self.silences = {}, {}, {}
        self.maintenance, self.silent, self.held, self.gone = None, False, False, False
        self.seconds, self.outages = {}, []  # the causes of the node and of each GPU; start, end and whether repaired
        joined = rng.choice((0, rng.randrange(SECONDS)))
        self.tell(joined, action("started"))
        for now in range(joined, SECONDS):
            told = len(self.rows)
            if now > joined and rng.random() < 0.15:
                self.act(now)
            self.count(now, cleared=any(each["type"] == "cleared" for each in self.rows[told:]))
        for key in self.faults:  # so that the history leads to the healthy verdict
            self.tell(SECONDS + 1, of_fault("cleared", **FAULTS[key]))
        for code in ("heard", "hold-end", "maintenance-end"):
            self.tell(SECONDS + 1, action(code))

    def tell(self, now, fields):
        self.rows.append(row(self.name, now, fields))

    def is_silenced(self, key, now):
        return self.silences.get(FAULTS[key].get("check", "kernel"), 0) > now

    def act(self, now):
        rng, what = self.rng, self.rng.choice(["fault"] * 6 + ["silence", "maintenance", "silent", "hold", "forget"])
        if self.gone:
            self.gone = False
            self.tell(now, action("hub-reached"))
        elif what == "fault":
            self.change_fault(rng.choice(list(FAULTS)), now)
        elif what == "silence":
            check = rng.choice(("kernel", "scratch"))
            self.silences[check] = until = rng.choice((0, now + rng.randrange(1, 60)))
            message = f"silenced {check} {lasting(until)}" if until else f"ended the silence of {check}"
            self.tell(now, action("silence" if until else "unsilence", message, check=check))
        elif what == "maintenance" and rng.random() < 0.6:
            renewed = self.maintenance and self.maintenance[1] >= now
            self.maintenance = self.maintenance[0] if renewed else now, now + rng.randrange(1, 60)
            self.tell(now, action("maintenance", f"in maintenance {lasting(self.maintenance[1])}"))
        elif what == "maintenance":
            self.maintenance = None
            self.tell(now, action("maintenance-end"))
        elif what == "silent":
            self.silent = not self.silent
            self.tell(now, action("silent" if self.silent else "heard"))
        elif what == "hold":
            self.held = not self.held
            self.tell(now, action("hold", "the node is held for a test") if self.held else action("hold-end"))
        elif rng.random() < 0.3:
            self.gone, self.silent = True, False
            self.tell(now, action("forgotten"))

    def change_fault(self, key, now):
        about = FAULTS[key] | {"silenced": self.is_silenced(key, now)}
        if key in self.faults and self.rng.random() < 0.8:
            self.tell(now, of_fault("cleared", **about, **self.faults.pop(key)))
            return
        kind = "changed" if key in self.faults else "opened"
        self.faults[key] = {"severity": self.rng.choice(("critical", "warning")), "observed": self.rng.random() < 0.2}
        self.tell(now, of_fault(kind, **about, **self.faults[key]))

    def count(self, now, cleared):
        critical = [key for key, how in self.faults.items() if how == {"severity": "critical", "observed": False}]
        stops = [key for key in critical if not (self.gone or self.is_silenced(key, now))]
        before, self.stopping = self.stopping, {key: self.stopping.get(key, now) for key in stops}
        if stops and not before:
            self.outages.append([now, SECONDS + 1, False])
        elif before and not stops:
            self.outages[-1][1:] = now, cleared and not before.keys() <= self.faults.keys()
        claims = [(since, 1, *key) for key, since in self.stopping.items()]
        if self.maintenance and now < self.maintenance[1]:
            claims.append((self.maintenance[0], 0, "maintenance", None))
        claims = [claim[2:] for claim in sorted(claims, key=lambda claim: (*claim[:3], claim[3] or ""))]
        claims += [("silent", None)] * self.silent + [("test", None)] * self.held
        if not self.gone:
            gpus = [next((cause for cause, device in claims if device in (None, gpu)), None) for gpu in GPUS]
            self.seconds[now] = claims[0][0] if claims else None, gpus


def test_the_sums_are_those_of_a_count_of_each_second(hub):
    rng = random.Random(SEED)
    nodes = [MadeUpNode(f"gpu{number}", rng) for number in range(NODES)]
    database = Database(hub.options["database"], hub.state_dir)
    database.migrate()
    database.close()
    write(hub, tables.records.insert(), [healthy_record(node.name, at(SECONDS + 1)) for node in nodes])
    write(hub, tables.fleet.update().values(revision=1))
    hub.start()
    rows = [each for node in nodes for each in node.rows]
    rng.shuffle(rows)
    for part in range(3):  # each report meets events from before those that the last one knew
        write(hub, tables.events.insert(), rows[part::3])
        report(hub)

    for since, until in [(-50, SECONDS), *(sorted(rng.sample(range(SECONDS), 2)) for _ in range(12))]:
        answer = report(hub, since, until, unit=1)
        seconds = [each for node in nodes for now, each in node.seconds.items() if since <= now < until]
        of_nodes, of_gpus = Counter(cause for cause, _ in seconds), Counter(c for _, gpus in seconds for c in gpus)
        stranded = sum(gpus.count(None) for cause, gpus in seconds if cause)
        del of_nodes[None], of_gpus[None]
        assert +Counter({each.cause: round(each.node_hours * HOUR) for each in answer.causes}) == of_nodes
        assert +Counter({each.cause: round(each.gpu_hours * HOUR) for each in answer.causes}) == of_gpus
        totals = (
            answer.capacity.node_hours,
            answer.lost.node_hours,
            answer.lost.gpu_hours,
            answer.lost.stranded_gpu_hours,
        )
        assert [round(each * HOUR) for each in totals] == [len(seconds), of_nodes.total(), of_gpus.total(), stranded]
        assert answer.planned.node_hours * HOUR == pytest.approx(of_nodes["maintenance"] + of_nodes["test"])

        outages = [outage for node in nodes for outage in node.outages]
        times = sorted(end - start for start, end, repaired in outages if repaired and since < end <= until)
        p90 = next((time for place, time in enumerate(times, 1) if place * 10 >= len(times) * 9), None)
        assert (answer.repairs.count, answer.repairs.p90_seconds) == (len(times), p90)
        assert answer.repairs.median_seconds == (statistics.median(times) if times else None)
        assert answer.repairs.open == sum(start < until < end for start, end, _ in outages)
