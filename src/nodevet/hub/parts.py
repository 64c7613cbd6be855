"""Follows each GPU by its serial number from node to node, and finds its history."""

import itertools
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from nodevet.api.fleet import NodeEvent
from nodevet.api.insights import GpuHistory, GpuStay
from nodevet.api.wire import from_json
from nodevet.hub.gpu_histories import drop_excess, in_order
from nodevet.hub.gpu_records import GPU_KEYS, GPU_RECORDS, NODE_GPUS, SeatedGpu
from nodevet.hub.gpu_tracker import GpuTracker, mark_unheard
from nodevet.hub.records import NODES
from nodevet.hub.storage import Transaction, View
from nodevet.model import EventType

MAX_FOUND = 100
_FAULT_EVENTS = EventType.OPENED.value, EventType.CHANGED.value


def follow_parts(tx: Transaction) -> None:
    for name, node in tx.changes.get(NODES, {}).items():
        if not node or node.silent:
            mark_unheard(tx, name, forgotten=not node)
        elif not node.name_clash:  # the verdict may be that of either machine
            GpuTracker(tx, name, node).follow_verdict()
    events: dict[str, list[NodeEvent]] = {}
    for row in tx.events:
        if (row["type"] in _FAULT_EVENTS or row["code"] == "replaced") and '"subject":"gpu:' in row["data"]:
            events.setdefault(row["node"], []).append(from_json(row["data"], NodeEvent))
    for name, own in events.items():
        if (node := tx[NODES].get(name)) and not node.name_clash:
            GpuTracker(tx, name, node).follow_events(own)
    if tx.changes.get(GPU_RECORDS):
        drop_excess(tx)


def history_of(view: View, serial: str) -> tuple[GpuHistory, ...]:
    """The GPU with this serial number or UUID, if the hub has seen it. The GPUs of one board may share a serial."""
    wanted = serial.strip().lower()
    return _find(view, wanted, lambda name: name in (wanted, f"gpu-{wanted}"), MAX_FOUND)


def search_gpus(view: View, text: str, limit: int = MAX_FOUND) -> tuple[GpuHistory, ...]:
    """The GPUs, past ones too, that have this text in their serial number or UUID. Those with a past come first."""
    wanted = text.strip().lower()
    return _find(view, wanted, lambda name: wanted in name, limit)


def returned_gpus(view: View) -> tuple[GpuHistory, ...]:
    """The GPUs that came back with a bad past and are in the fleet now, the latest first."""
    returned = (record.history for record in view[GPU_RECORDS].values() if record.history.returned)
    nodes = view[NODES]
    return tuple(sorted((gpu for gpu in returned if gpu.node in nodes), key=lambda g: g.stays[-1].since, reverse=True))


def _find(view: View, text: str, fits: Callable[[str], bool], limit: int) -> tuple[GpuHistory, ...]:
    if not text:
        return ()
    matching = (
        (key, record.history)
        for key, record in view[GPU_RECORDS].items()
        if any(fits(name.lower()) for name in (key, record.history.serial, *record.aliases))
    )
    found = dict(itertools.islice(matching, limit))
    # A GPU that has only ever sat in one place has no record, and its stay there is in none.
    for gpu, stay in _find_seated(view, text, fits):
        key = view[GPU_KEYS].get(gpu.id, gpu.id)
        if key not in found and len(found) == limit:
            break
        known = found.get(key) or GpuHistory(serial=gpu.serial, uuid=gpu.uuid, product=gpu.product, stays=())
        if not any((each.node, each.subject) == (stay.node, stay.subject) for each in known.stays):
            found[key] = replace(known, stays=in_order([*known.stays, stay]))
    return tuple(_as_shown(view, gpu) for gpu in found.values())


def _find_seated(view: View, text: str, fits: Callable[[str], bool]) -> Iterator[tuple[SeatedGpu, GpuStay]]:
    for node, gpus in view[NODE_GPUS].items():
        for gpu in gpus.seated if text in gpus.packed.lower() else ():
            if fits(gpu.serial.lower()) or fits(gpu.uuid.lower()):
                yield gpu, GpuStay(node=node, subject=gpu.subject, since=gpus.since)


def _as_shown(view: View, gpu: GpuHistory) -> GpuHistory:
    """Ends its stay in a node that was forgotten."""
    if (gpus := view[NODE_GPUS].get(gpu.node)) and gpus.forgotten:
        gpu = replace(gpu, stays=(*gpu.stays[:-1], replace(gpu.stays[-1], until=gpus.unheard_since)))
    return gpu if gpu.node else replace(gpu, returned=None)
