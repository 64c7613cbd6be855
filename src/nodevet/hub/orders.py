"""An operator's silence, clear and maintenance for many nodes. Each waits at the hub until its node has answered."""

import secrets
from collections.abc import Sequence
from datetime import datetime, timedelta

from msgspec.structs import replace

from nodevet.api.fleet import CLEAR_VERIFY, SILENCE_FAULTS, OperatorRequest, Receipt, Verb
from nodevet.config.hosts import expand, fold
from nodevet.errors import BadInput
from nodevet.hub import history, job_counts
from nodevet.hub.records import NODES, ORDERS, Order
from nodevet.hub.storage import Transaction, View
from nodevet.model import JobCountState, Maintenance, one_line

MAX_WAITING = 32  # for one node
ANSWERS_KEPT = timedelta(minutes=10)
WAITS_FOR = timedelta(days=7)
LONGEST = 3650 * 86400


def queue_order(tx: Transaction, verb: Verb, names: Sequence[str], command: OperatorRequest, by: str) -> str:
    """Queues an order for each of these nodes, and returns its id."""
    words, reason = tuple(one_line(word, 256) for word in command.words), one_line(command.reason)
    if not reason:
        raise BadInput("an order for the fleet needs a reason")
    if not 0 <= command.seconds <= LONGEST:
        raise BadInput("seconds must be from 0, which ends it, to ten years")
    if verb is Verb.SILENCE and len(words) != 1:
        raise BadInput("name one check to silence")
    if verb is Verb.CLEAR and (bool(words) == command.all or len(words) > 3):
        raise BadInput("name a fault by its check, subject or code, or ask for all; not both")
    if (command.forget or command.verify) and verb is not Verb.CLEAR:
        raise BadInput(f"{'forget' if command.forget else 'verify'} is only for a clear")
    if command.forget and command.verify:
        raise BadInput("forget says that the hardware is gone, and verify that it was mended; not both")
    only = one_line(command.code, 256), one_line(command.subject, 256)
    if (command.code or command.subject) and verb is not Verb.SILENCE:
        raise BadInput("code and subject are only for a silence")
    if (command.code and not only[0]) or (command.subject and not only[1]):
        raise BadInput("code and subject must not be blank")
    until = None if verb is Verb.CLEAR else tx.now + timedelta(seconds=command.seconds)
    order = Order(id=secrets.token_hex(8), verb=verb, words=words, given=tx.now, until=until, by=by, reason=reason)
    order = replace(order, verb=CLEAR_VERIFY if command.verify else verb, forget=command.forget)
    if any(only):
        order = replace(order, verb=SILENCE_FAULTS, words=(*words, *only))
    for name in names:
        # A later order of the same kind replaces one that is still waiting.
        kept = [o for o in tx[ORDERS].get(name, ()) if o.changed is not None or _kind(o) != _kind(order)]
        if sum(each.changed is None for each in kept) >= MAX_WAITING:
            tx[ORDERS][name] = (*kept, replace(order, changed=0, problem=f"{MAX_WAITING} orders are already waiting"))
            continue
        tx[ORDERS][name] = (*kept, order)
        # Noted at once, so that a node that is already down pages nobody.
        if verb is Verb.MAINTENANCE and until and ((node := tx[NODES][name]).maintenance or command.seconds):
            tx[NODES][name] = replace(node, maintenance=Maintenance(until, by, reason))
    said = " ".join((verb, *["--forget"] * command.forget, *["--verify"] * command.verify, *words))
    said += "".join(f" --{key} {value}" for key, value in zip(("code", "subject"), only, strict=True) if value)
    history.record_action(tx, "", f"fleet-{verb}", f"{said} on {fold(names)}", by, reason)
    return order.id


def record_answer(tx: Transaction, name: str, order: str, changed: int, problem: str) -> None:
    answered = {"changed": changed, "problem": one_line(problem)}
    if orders := tx[ORDERS].get(name):
        tx[ORDERS][name] = tuple(replace(each, **answered) if each.id == order else each for each in orders)


def drop_expired(tx: Transaction) -> None:
    for name, orders in tx[ORDERS].copy().items():
        kept = [o for o in orders if tx.now < (o.given + ANSWERS_KEPT if o.changed is not None else _expiry(o))]
        tx[ORDERS][name] = tuple(kept) or None


def make_receipt(view: View, order: str, names: Sequence[str], now: datetime) -> Receipt:
    groups: dict[str, list[str]] = {"done": [], "unchanged": [], "waiting": []}
    failed: dict[str, list[str]] = {}
    for name in names:
        found = next((each for each in view[ORDERS].get(name, ()) if each.id == order), None)
        if found and found.problem:
            failed.setdefault(found.problem, []).append(name)
        elif found:
            groups["waiting" if found.changed is None else "done" if found.changed else "unchanged"].append(name)
    return Receipt(
        done=fold(groups["done"]),
        unchanged=fold(groups["unchanged"]),
        waiting=fold(groups["waiting"]),
        failed={problem: fold(hosts) for problem, hosts in failed.items()},
        not_returned=fold(name for name in names if (node := view[NODES].get(name)) and node.not_returned(now)),
    )


def add_job_counts(view: View, receipt: Receipt, names: Sequence[str], now: datetime) -> Receipt:
    """Completes the receipt of a maintenance that begins. A node is done only if its last job has ended."""
    done, ordered = set(expand(receipt.done)), set(names).difference(*map(expand, receipt.failed.values()))
    jobs = job_counts.group_job_counts(view, ordered, now)
    states = {name: group.state for group in jobs for name in expand(group.hosts)}
    busy = {name for name in done if states.get(name, JobCountState.IDLE) is not JobCountState.IDLE}
    message = f"in maintenance, but jobs may still run: {fold(busy)}" if busy else ""  # for an older client
    ended = ordered - done - states.keys()  # as when a later order has overtaken this one
    return replace(receipt, message=message, done=fold(done - busy), jobs=jobs, ended=fold(ended))


def _kind(order: Order) -> object:
    return order.verb, order.words, order.forget


def _expiry(order: Order) -> datetime:
    return max(order.given + WAITS_FOR, order.until or order.given)
