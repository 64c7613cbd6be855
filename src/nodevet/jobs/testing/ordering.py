"""Gives orders to all the nodes of a job at once."""

from collections.abc import Mapping

import msgspec

from nodevet.errors import BadInput
from nodevet.jobs.nodes.interfaces import JobNodes, summarize
from nodevet.jobs.nodes.job_gate import SILENT
from nodevet.jobs.nodes.messages import Question, Request
from nodevet.jobs.testing.orders import Order, OrderReply, TestAgain, TestAlone
from nodevet.model import Outcome, Subject, Untested


def give_order(nodes: JobNodes, order: Order) -> dict[str, OrderReply]:
    """Each node's reply, with `broke` for one that gave none. Raises `BadInput` if a node finds a mistake."""
    parts = order.orders.values() if isinstance(order, TestAgain) else [order]
    patient = any(isinstance(each, TestAlone) and not each.brief for each in parts)
    answers = nodes.ask(Question(Request.TEST, patient=patient, order=msgspec.Raw(msgspec.json.encode(order))))
    if mistakes := {node: answer.bad_input for node, answer in answers.items() if answer.bad_input}:
        raise BadInput(summarize(mistakes))
    replies = dict.fromkeys(nodes.names, OrderReply(broke=SILENT))
    for node, answer in answers.items():
        trouble = OrderReply(broke=answer.trouble)
        replies[node] = trouble if answer.trouble else msgspec.json.decode(answer.reply, type=OrderReply)
    return replies


def list_broken(reasons: Mapping[str, str], check: str, subject: str = Subject.NODE) -> tuple[Untested, ...]:
    """An entry of the report for each node that has a reason."""
    return tuple(
        Untested(node=node, check=check, subject=subject, outcome=Outcome.UNKNOWN, reason=reason)
        for node, reason in reasons.items()
        if reason
    )
