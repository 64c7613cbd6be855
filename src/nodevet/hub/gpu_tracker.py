"""Reads from a node's verdicts and events which GPUs came and went, and whose each fault was."""

from collections.abc import Collection, Sequence
from datetime import datetime, timedelta

from msgspec.structs import replace

from nodevet.api.insights import GpuFault
from nodevet.hub.gpu_histories import CLOCK_SLACK, GpuHistoryWriter
from nodevet.hub.gpu_records import GPU_KEYS, GPU_RECORDS, MAX_GPUS, NODE_GPUS, FormerGpu, NodeGpus, SeatedGpu, pack
from nodevet.hub.records import NodeRecord
from nodevet.hub.storage import Transaction
from nodevet.model import NEW_NODE, PART_REPLACED, ClearsOn, Event, EventType, Fault, Severity, one_line

MISSING = "gpu-missing"
LONG_SILENCE = timedelta(days=7)  # after this, a node's GPUs may have been anywhere
MAX_FORMER = 32
# These are about a GPU's settings, the jobs on it, or the steps of a repair, and not about the part.
_NOT_THE_PARTS = {
    *("gpu-vbios", "gpu-mig", "gpu-partition", "gpu-compute-mode", "gpu-clocks", "gpu-leftover", "gpu-leftover-ended"),
    *("fabric-manager", "fabric-not-ready", "fabric-split", PART_REPLACED, NEW_NODE),
}


class GpuTracker:
    """Follows the GPUs of one node through one transaction."""

    def __init__(self, tx: Transaction, name: str, node: NodeRecord) -> None:
        self._tx = tx
        self._name = name
        self._node = node

    def follow_verdict(self) -> None:
        verdict, known = self._node.verdict, self._tx[NODE_GPUS].get(self._name)
        if known:
            self._follow_slots(known)
        elif listed := self._list_gpus():
            self._tx[NODE_GPUS][self._name] = NodeGpus(
                packed=pack(listed), since=self._tx.now, boot_id=self._node.boot_id
            )
            missing = {fault.subject for fault in verdict.faults if fault.code == MISSING}
            for gpu in listed:
                if gpu.subject not in missing and self._may_have_history(gpu):
                    writer = self._writer(gpu, listed)
                    if writer.record:
                        writer.arrive()
        for fault in verdict.faults:
            # A fault that awaits its tests has been mended, and may name the GPU that replaced the bad one.
            if fault.subject.startswith("gpu:") and fault.clears_on is not ClearsOn.VERIFICATION:
                self._follow_fault(fault)

    def follow_events(self, events: Sequence[Event]) -> None:
        missing = [event for event in events if (event.type, event.code) == (EventType.OPENED, MISSING)]
        for event in events:
            at_once = {other.subject for other in missing if abs(other.time - event.time) <= CLOCK_SLACK}
            if event.code != MISSING or not self._misses_all(at_once):
                self._follow_event(event)

    def _misses_all(self, also: Collection[str] = ()) -> bool:
        """Whether no GPU answers, as when the driver isn't loaded. That says nothing about any one of them."""
        verdict = self._node.verdict
        missing = {*also, *(fault.subject for fault in verdict.faults if fault.code == MISSING)}
        return all(gpu.subject in missing for gpu in verdict.gpus)

    def _follow_event(self, event: Event) -> None:
        if not (known := self._tx[NODE_GPUS].get(self._name)):
            return
        if event.type is EventType.ACTION:
            self._follow_replacement(known, event)
            return
        got_worse = event.type is EventType.CHANGED and event.was is Severity.WARNING
        if not ((got_worse or event.type is EventType.OPENED) and self._counts(event)):
            return
        # The open fault knows its GPU better than the times do.
        same = (f for f in self._node.verdict.faults if (f.subject, f.code) == (event.subject, event.code))
        fault = next((f for f in same if f.since <= event.time + CLOCK_SLACK), None)
        entry = self._entry(event, event.time)
        owner = self._owner_of(known, fault) if fault else self._owner_at(known, event.subject, event.time)
        if owner and (writer := self._begin_history(known, owner, event.code)):
            was_bad = bool(writer.record and writer.record.history.past)
            writer.add_fault_event(entry, got_worse=got_worse)
            if not was_bad and owner not in known.seated:
                self._tell_new_node(owner)

    def _list_gpus(self) -> list[SeatedGpu]:
        listed = (SeatedGpu.of(gpu) for gpu in self._node.verdict.gpus[:MAX_GPUS])
        return list({gpu.id: gpu for gpu in listed if gpu.id}.values())

    def _may_have_history(self, gpu: SeatedGpu) -> bool:
        keys, records = self._tx[GPU_KEYS], self._tx[GPU_RECORDS]
        return gpu.id in records or gpu.id in keys or gpu.serial in keys or gpu.serial in records

    def _writer(self, gpu: SeatedGpu, siblings: list[SeatedGpu]) -> GpuHistoryWriter:
        shared = any(other.serial == gpu.serial and other.id != gpu.id for other in siblings)
        return GpuHistoryWriter(self._tx, self._name, gpu, shares_serial=shared)

    def _follow_slots(self, known: NodeGpus) -> None:
        node, verdict, now = self._node, self._node.verdict, self._tx.now
        rebooted = node.boot_id != known.boot_id
        as_told = "\n".join([f"{gpu.subject}\t{gpu.uuid}\t{gpu.serial}\t{gpu.product}" for gpu in verdict.gpus])
        if as_told == known.packed and not (rebooted or known.unheard_since):
            return
        before, after = known.seated, self._find_seated(known, rebooted)
        old, new = ({(gpu.subject, gpu.id) for gpu in gpus} for gpus in (before, after))
        left = [gpu for gpu in before if (gpu.subject, gpu.id) not in new]
        away = known.unheard_since and rebooted and (known.forgotten or now - known.unheard_since >= LONG_SILENCE)
        if away and (verdict.starting or not after):
            return  # it still lists the GPUs that it had when it left
        for gpu in before:
            writer = self._writer(gpu, before)
            if gpu in left or (away and writer.record and writer.record.history.node == self._name):
                moved = any(gpu.id == other.id for other in after) and not away
                writer.leave(known.since, now if moved else known.unheard_since or now)
                old.remove((gpu.subject, gpu.id))
        for gpu in after:
            if (gpu.subject, gpu.id) not in old:
                self._writer(gpu, after).arrive()
        looked = not (verdict.starting or verdict.maintenance)
        self._tx[NODE_GPUS][self._name] = NodeGpus(
            packed=pack(after),
            since=known.since,
            boot_id=node.boot_id if looked else known.boot_id,
            former=(*known.former, *(FormerGpu(gpu.subject, gpu.id, now) for gpu in left))[-MAX_FORMER:],
        )

    def _find_seated(self, known: NodeGpus, rebooted: bool) -> list[SeatedGpu]:
        """The GPUs that are in the node. Its verdict also lists those that it misses."""
        verdict, seated = self._node.verdict, known.seated
        if not (listed := self._list_gpus()):
            return seated if verdict.starting or verdict.maintenance or verdict.faults else []  # it may be blind
        missing = {fault.subject: fault for fault in verdict.faults if fault.code == MISSING}
        reported, ids = {check.name for check in verdict.checks}, {gpu.id for gpu in seated}
        former = {each.id for each in known.former}

        def is_there(gpu: SeatedGpu) -> bool:
            fault = missing.get(gpu.subject)
            if gpu.id not in ids:
                return not (gpu.id in former and (fault or verdict.starting))
            # One that falls off the bus is still in its slot. One that the node has booted without may not be.
            looked = fault and fault.clears_on is not ClearsOn.VERIFICATION and fault.check in reported
            return not (rebooted and looked) or self._misses_all()

        return list(filter(is_there, listed))

    def _follow_fault(self, fault: Fault) -> None:
        known = self._tx[NODE_GPUS].get(self._name)
        owner = self._owner_of(known, fault) if known and self._counts(fault) else None
        if known and owner and (writer := self._begin_history(known, owner, fault.code)):
            writer.add_open_fault(self._entry(fault, fault.since))

    def _counts(self, fault: Fault | Event) -> bool:
        excused = fault.code == MISSING and (self._node.in_maintenance(self._tx.now) or self._misses_all())
        return not (fault.shared or fault.observed or excused or fault.code in _NOT_THE_PARTS)

    def _entry(self, fault: Fault | Event, time: datetime) -> GpuFault:
        return GpuFault(
            time=time,
            node=self._name,
            code=one_line(fault.code, 64),
            severity=fault.severity or Severity.WARNING,
            remedy=fault.remedy,
            message=one_line(fault.message, 200),
        )

    def _owner_of(self, known: NodeGpus, fault: Fault) -> SeatedGpu | None:
        former = {each.as_seated(): each.until for each in known.former if each.subject == fault.subject}
        # A fault that stays open through a replacement takes the UUID of the new GPU.
        for gpu, until in former.items():
            if fault.since < until and self._writer(gpu, []).has_fault(self._entry(fault, fault.since)):
                return gpu
        if fault.uuid:
            return next((gpu for gpu in (*known.seated, *former) if gpu.uuid == fault.uuid), None)
        return self._owner_at(known, fault.subject, fault.since)

    def _owner_at(self, known: NodeGpus, subject: str, time: datetime) -> SeatedGpu | None:
        if former := next((each for each in known.former if each.subject == subject and time < each.until), None):
            return former.as_seated()
        return next((gpu for gpu in known.seated if gpu.subject == subject), None)

    def _begin_history(self, known: NodeGpus, gpu: SeatedGpu, code: str) -> GpuHistoryWriter | None:
        """The writer for a GPU's fault. There is none if the node only misses a GPU that is now in another."""
        writer = self._writer(gpu, seated := known.seated)
        record = writer.begin(known.since) if gpu in seated else writer.record
        moved_on = record and record.history.stays[-1].node != self._name
        return writer if record and not (moved_on and code == MISSING) else None

    def _follow_replacement(self, known: NodeGpus, event: Event) -> None:
        """Takes the agent's time for a replacement, which the hub may have heard of much later."""
        later = (each for each in known.former if each.subject == event.subject and each.until > event.time)
        if first := next(later, None):
            former = tuple(replace(each, until=event.time) if each is first else each for each in known.former)
            self._tx[NODE_GPUS][self._name] = replace(known, former=former)
        elif event.time < known.since and (gpu := self._owner_at(known, event.subject, event.time)):
            self._writer(gpu, known.seated).drop_faults_before(event.time)  # they were of a GPU that the hub never saw

    def _tell_new_node(self, gone: SeatedGpu) -> None:
        """Looks for a GPU whose first fault is heard of only after it has left. That is rare, so it may search."""
        holders = [(name, gpus) for name, gpus in self._tx[NODE_GPUS].copy().items() if gone.id in gpus.packed]
        for name, gpus in holders:
            for gpu in (gpu for gpu in gpus.seated if gpu.id == gone.id and name != self._name):
                writer = GpuHistoryWriter(self._tx, name, gpu, shares_serial=True)
                if writer.begin(gpus.since).history.node == name:
                    writer.tell_if_returned()


def mark_unheard(tx: Transaction, name: str, *, forgotten: bool) -> None:
    if known := tx[NODE_GPUS].get(name):
        tx[NODE_GPUS][name] = replace(known, unheard_since=known.unheard_since or tx.now, forgotten=forgotten)
