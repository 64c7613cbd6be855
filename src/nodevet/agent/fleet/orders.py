"""Carries out the orders that an operator gave the hub. An order that comes twice is carried out once."""

from datetime import UTC, datetime, timedelta
from functools import partial

from nodevet import policy
from nodevet.agent.core import Agent
from nodevet.api.fleet import CLEAR_VERIFY, SILENCE_FAULTS, Verb
from nodevet.api.v1 import hub_pb2 as pb
from nodevet.errors import BadInput
from nodevet.model import Event, Subject, one_line

REMEMBERED = 64  # orders


async def execute_order(agent: Agent, order: pb.Order) -> pb.Done:
    results = agent.notes("hub").data.setdefault("orders", {})
    if order.id not in results:
        try:
            results[order.id] = "", len(await _carry_out(agent, order))
        except (BadInput, OverflowError) as error:
            results[order.id] = one_line(str(error)), 0
        for old in list(results)[:-REMEMBERED]:
            del results[old]
        await agent.ledger.apply(policy.advance)
    problem, events = results[order.id]
    return pb.Done(order=order.id, problem=problem, events=events)


async def _carry_out(agent: Agent, order: pb.Order) -> list[Event]:
    now, by, reason = datetime.now(UTC), one_line(order.by, 64), one_line(order.reason)
    until = now + timedelta(seconds=order.seconds_left)
    if order.verb == Verb.MAINTENANCE:
        return await agent.maintain(until, by, reason)
    if order.verb in (Verb.SILENCE, SILENCE_FAULTS):
        check, code, subject = map(one_line, [*order.words, "", "", ""][:3])
        step = partial(policy.silence, check=check, until=until, by=by, reason=reason, code=code, subject=subject)
        return await agent.ledger.apply(step)
    if order.verb not in (Verb.CLEAR, CLEAR_VERIFY):
        raise BadInput(f"this agent is too old for the order {order.verb[:64]!r}")
    words, given, events = tuple(map(Subject.parse, order.words)), now - timedelta(seconds=order.age), []
    for key, tracked in list(agent.ledger.record.faults.items()):
        check, stored = next(iter(tracked.findings.items()))
        if tracked.matches(words) and stored.since <= given and key in agent.ledger.record.faults:
            fault = check, tracked.subject, tracked.code
            events += await agent.clear(fault, by, reason, forget=order.forget, verify=order.verb == CLEAR_VERIFY)
    return events
