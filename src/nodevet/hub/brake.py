"""Permits for evictions, resets and reboots. One covers a node from its first disruption until it is back."""

from collections.abc import Mapping
from datetime import datetime, timedelta

from msgspec.structs import replace

from nodevet.api.fleet import Brake, Disruption, Pause, Permit
from nodevet.hub import cap, history, idle_tests, incidents
from nodevet.hub.records import FLEET, NODES, PERMITS, Fleet
from nodevet.hub.settings import HubOptions
from nodevet.hub.storage import Transaction, View
from nodevet.model import Decision, Granted, Refused

HOUR, COOLDOWN = timedelta(hours=1), timedelta(minutes=2)


def request_permit(tx: Transaction, name: str, action: Disruption, options: HubOptions) -> Decision:
    """Grants or renews a node's permit, or says why not.

    A node asks before each step, so that a pause or an incident also stops the repairs that are under way.
    """
    # That is a pass over all nodes, and the nodes of a large incident keep asking.
    if not incidents.find_blocking(tx, name, tx[NODES][name].disruptive_causes):
        incidents.update_incidents(tx, options)
    end_permit_if_done(tx, name)
    node, fleet, brake = tx[NODES][name], tx[FLEET].get("", Fleet()), brake_status(tx, tx.now, options)
    held = next((permit for permit in brake.permits if permit.node == name), None)
    if brake.paused:
        return Refused(f"{brake.paused.by} has paused the fleet{brake.paused.reason and ': '}{brake.paused.reason}")
    if node.name_clash:  # one permit would cover several machines
        return Refused(f"name clash: {node.name_clash}")
    if action is Disruption.TEST:
        return idle_tests.request_permit(tx, name, options)
    if capped := cap.find_reason_capped(tx, name, options):
        return Refused(f"it is kept in service: {capped}")
    if incident := incidents.find_blocking(tx, name, node.disruptive_causes):
        return Refused(f"it is part of incident {incident.id}; to go on: nodevet fleet agree {incident.id}")
    if not held and action is Disruption.EVICT and fleet.resting.get(name, tx.now) > tx.now:
        return Refused("its last permit ran out, and others get a turn")
    if held and action is Disruption.EVICT:  # a disruption budget may block it for ever, so this renews nothing
        return Granted()
    if not held and len(brake.permits) >= brake.at_once:
        return Refused(f"the limit of {brake.at_once} at once is reached")
    if not held and brake.this_hour >= brake.per_hour:
        return Refused(f"the limit of {brake.per_hour} an hour is reached")
    if not held:
        tx[FLEET][""] = replace(fleet, granted=(*_within_the_hour(fleet, tx.now), tx.now))
    lasts = options.reboot_for if action is Disruption.REBOOT else options.permit_for
    if held and held.action is Disruption.REBOOT and held.boot_id == node.boot_id:
        action = held.action  # the reboot is still to come
    if not held or held.action is not action:
        history.record_action(tx, name, "permit", f"may {action.replace('_gpu', ' a GPU')}")
    expires = max(tx.now + timedelta(seconds=lasts), held.expires if held else tx.now)
    granted = held.granted if held else tx.now
    tx[PERMITS][name] = Permit(node=name, action=action, granted=granted, expires=expires, boot_id=node.boot_id)
    return Granted()


def end_permit_if_done(tx: Transaction, name: str) -> None:
    """Ends a permit that has expired, or whose node is back. A reboot that was allowed must have happened first."""
    if not (permit := tx[PERMITS].get(name)):
        return
    node = tx[NODES].get(name)
    back = node and node.usable and (permit.action is not Disruption.REBOOT or permit.boot_id != node.boot_id)
    if back or permit.expires <= tx.now:
        del tx[PERMITS][name]
        if not back and permit.action is Disruption.EVICT:
            fleet = tx[FLEET].get("", Fleet())
            resting = {other: until for other, until in fleet.resting.items() if until > tx.now}
            tx[FLEET][""] = replace(fleet, resting=resting | {name: tx.now + COOLDOWN})
        history.record_action(tx, name, "permit-ended", "the node is back" if back else "its permit has expired")


def pause(tx: Transaction, by: str, reason: str) -> str:
    tx[FLEET][""] = replace(tx[FLEET].get("", Fleet()), paused=Pause(tx.now, by, reason))
    history.record_action(tx, "", "paused", "paused all disruption", by, reason)
    return "paused: nothing is evicted, reset or rebooted until `nodevet fleet resume`"


def resume(tx: Transaction, by: str, reason: str) -> str:
    if not (fleet := tx[FLEET].get("", Fleet())).paused:
        return "the fleet was not paused"
    tx[FLEET][""] = replace(fleet, paused=None)
    history.record_action(tx, "", "resumed", "resumed disruption", by, reason)
    return "resumed"


def brake_status(source: Transaction | View, now: datetime, options: HubOptions) -> Brake:
    permits: Mapping[str, Permit] = source[PERMITS]
    fleet, size = source[FLEET].get("", Fleet()), len(source[NODES])
    return Brake(
        paused=fleet.paused,
        permits=tuple(permit for permit in permits.values() if permit.expires > now),
        at_once=options.at_once.of(size),
        this_hour=len(_within_the_hour(fleet, now)),
        per_hour=options.per_hour.of(size),
    )


def _within_the_hour(fleet: Fleet, now: datetime) -> list[datetime]:
    return [time for time in fleet.granted if now - time < HOUR]
