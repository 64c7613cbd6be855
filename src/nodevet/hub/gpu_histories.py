"""Writes the GPUs' histories: arrivals, departures and faults."""

import itertools
from collections.abc import Callable, Iterable
from datetime import datetime, timedelta

from msgspec.structs import replace

from nodevet.api.insights import GpuFault, GpuHistory, GpuStay
from nodevet.hub import history
from nodevet.hub.gpu_records import GPU_KEYS, GPU_RECORDS, GpuRecord, SeatedGpu
from nodevet.hub.records import NODES
from nodevet.hub.storage import Transaction
from nodevet.model import Event, EventType, Severity, one_line

RETURNED = "gpu-returned"
MAX_HISTORIES = 20_000
MAX_STAYS, MAX_FAULTS = 30, 50  # of one GPU
CLOCK_SLACK = timedelta(seconds=5)  # the hub shifts a node's times, and not twice by quite the same amount


class GpuHistoryWriter:
    """Changes the history of one GPU, as a node reports it."""

    def __init__(self, tx: Transaction, node: str, gpu: SeatedGpu, *, shares_serial: bool = False) -> None:
        self._tx = tx
        self._node = node
        self._gpu = gpu
        self._serial = "" if shares_serial else gpu.serial
        self._key = self._find_key()

    @property
    def record(self) -> GpuRecord | None:
        return self._tx[GPU_RECORDS].get(self._key)

    def _find_key(self) -> str:
        keys, records = self._tx[GPU_KEYS], self._tx[GPU_RECORDS]
        if (key := keys.get(self._gpu.id, self._gpu.id)) in records:
            return key
        # A repair may give it another UUID.
        known = records.get(key := keys.get(self._serial, self._serial))
        return key if known and not self._works_elsewhere(known.history) else self._gpu.id

    def _works_elsewhere(self, other: GpuHistory) -> bool:
        """Whether that GPU is in use right now, and so is another one with the same serial number."""
        node = self._tx[NODES].get(other.node)
        if (
            not node
            or node.silent
            or any(f.uuid == other.uuid and f.code == "gpu-missing" for f in node.verdict.faults)
        ):
            return False
        return any(gpu.uuid == other.uuid for gpu in node.verdict.gpus)

    def begin(self, since: datetime) -> GpuRecord:
        """Makes sure that it has a history, with its stay in this slot. One with no past gets that only now."""
        gpu = self._gpu
        record = self.record or GpuRecord(GpuHistory(serial=gpu.serial, uuid=gpu.uuid, product=gpu.product, stays=()))
        if not any(map(self._is_here, stays := record.history.stays)):
            stay = GpuStay(node=self._node, subject=gpu.subject, since=since)
            record = replace(record, history=replace(record.history, stays=in_order([*stays, stay])))
        return self._store(record)

    def arrive(self) -> None:
        """Starts a stay, and tells if a GPU with a bad past has come back."""
        now, gpu = self._tx.now, self._gpu
        old = (self.record or self.begin(now)).history
        last = old.stays[-1]
        if self._is_here(last) and not last.until:
            return
        stays = in_order([*old.stays, GpuStay(node=self._node, subject=gpu.subject, since=now)])
        identity = {"uuid": gpu.uuid or old.uuid, "serial": gpu.serial or old.serial}
        self._change(stays=stays, **identity)
        if last.node != self._node or (last.until and last.until < now) or last.subject == gpu.subject:
            self.tell_if_returned()  # else it has only changed its slot

    def tell_if_returned(self) -> None:
        if not ((record := self.record) and (gpu := record.history).past):
            return
        self._change(returned=self._tx.now)
        message = one_line(f"GPU {gpu.name} is back, in {self._node} at {self._gpu.subject}; it had {gpu.past}", 1000)
        event = Event(time=self._tx.now, type=EventType.ACTION, code=RETURNED, message=message, by=history.HUB)
        history.add_event(self._tx, self._node, replace(event, subject=self._gpu.subject))

    def leave(self, since: datetime, until: datetime) -> None:
        stays = self.begin(since).history.stays
        ended = (replace(s, until=max(s.since, until)) if self._is_here(s) and not s.until else s for s in stays)
        self._change(stays=tuple(ended))

    def has_fault(self, fault: GpuFault) -> bool:
        """Whether its history has this open fault, which began at `fault.time`, at any severity."""
        return bool(self._find_fault(fault, lambda known: known.time >= fault.time - CLOCK_SLACK))

    def add_open_fault(self, fault: GpuFault) -> None:
        """Adds a fault from a verdict, unless it is known."""
        if known := self._find_fault(fault, lambda known: known.time >= fault.time - CLOCK_SLACK):
            self._raise_severity(known, fault)
        elif record := self.record:
            self._append(fault, (*record.without_event, fault)[-MAX_FAULTS:])

    def add_fault_event(self, fault: GpuFault, *, got_worse: bool) -> None:
        """Adds a fault from an event. Each event comes once, so it counts unless a verdict has shown it first."""
        if not (record := self.record):
            return
        waiting = record.without_event
        shown = self._find_fault(fault, lambda known: known.time <= fault.time + CLOCK_SLACK, among=waiting)
        if shown:
            self._store(replace(record, without_event=tuple(each for each in waiting if each is not shown)))
        elif got_worse and (known := self._find_fault(fault, lambda known: known.time <= fault.time + CLOCK_SLACK)):
            self._raise_severity(known, fault)
        else:
            self._append(fault, waiting)

    def drop_faults_before(self, time: datetime) -> None:
        if record := self.record:
            self._change(faults=tuple(f for f in record.history.faults if f.node != self._node or f.time >= time))

    def _find_fault(
        self, like: GpuFault, fits: Callable[[GpuFault], bool], among: tuple[GpuFault, ...] | None = None
    ) -> GpuFault | None:
        if among is None:
            among = record.history.faults if (record := self.record) else ()
        return next((f for f in reversed(among) if (f.node, f.code) == (like.node, like.code) and fits(f)), None)

    def _raise_severity(self, known: GpuFault, fault: GpuFault) -> None:
        if (record := self.record) and (known.severity, fault.severity) == (Severity.WARNING, Severity.CRITICAL):
            worse = replace(fault, time=known.time)
            self._change(faults=tuple(worse if each is known else each for each in record.history.faults))

    def _append(self, fault: GpuFault, without_event: tuple[GpuFault, ...]) -> None:
        if record := self.record:
            by_weight = sorted([*record.history.faults, fault], key=lambda f: (f.severity is Severity.CRITICAL, f.time))
            faults = tuple(sorted(by_weight[-MAX_FAULTS:], key=lambda f: f.time))
            self._store(replace(record, history=replace(record.history, faults=faults), without_event=without_event))

    def _is_here(self, stay: GpuStay) -> bool:
        return (stay.node, stay.subject) == (self._node, self._gpu.subject)

    def _change(self, **fields: object) -> None:
        if record := self.record:
            self._store(replace(record, history=replace(record.history, **fields)))

    def _store(self, record: GpuRecord) -> GpuRecord:
        for alias in {self._gpu.id, self._serial} - {"", self._key, *record.aliases}:
            if alias not in self._tx[GPU_KEYS]:
                self._tx[GPU_KEYS][alias] = self._key
                record = replace(record, aliases=(*record.aliases, alias))
        self._tx[GPU_RECORDS][self._key] = record
        return record


def in_order(stays: Iterable[GpuStay]) -> tuple[GpuStay, ...]:
    """The stays, oldest first. Each ends when the next begins, as a silent node goes on listing a GPU that has left."""
    ordered = sorted(stays, key=lambda stay: stay.since)[-MAX_STAYS:]
    pairs = itertools.pairwise(ordered)
    return *(replace(stay, until=min(stay.until or then.since, then.since)) for stay, then in pairs), *ordered[-1:]


def drop_excess(tx: Transaction) -> None:
    """Keeps the number of histories within the limit. Those with no critical fault go first, and then the oldest."""
    if len(records := tx[GPU_RECORDS]) <= MAX_HISTORIES:
        return

    def worth(gpu: GpuHistory) -> tuple[bool, datetime]:
        last = gpu.stays[-1]
        return any(fault.severity is Severity.CRITICAL for fault in gpu.faults), last.until or tx.now

    for key, record in sorted(records.copy().items(), key=lambda item: worth(item[1].history))[
        : -MAX_HISTORIES * 9 // 10
    ]:
        del records[key]
        for alias in record.aliases:
            del tx[GPU_KEYS][alias]
