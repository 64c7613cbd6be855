"""The commands that an operator may run about an incident, ready to paste into a shell."""

import shlex
from collections.abc import Iterator, Mapping, Sequence

from nodevet.api.fleet import SILENT, NextCommand
from nodevet.hub.records import Incident, NodeRecord, cause_of
from nodevet.model import Fault, Subject, one_line

NODES_READ = 100  # of an incident's, to learn which checks see its fault
MAX_CHECKS = 3


def next_commands(incident: Incident, nodes: Mapping[str, NodeRecord]) -> tuple[NextCommand, ...]:
    commands = []
    if not incident.agreed_by and (incident.disruptive or incident.capped):
        held = ["Capped nodes stay in service"] * bool(incident.capped) + ["No permits"] * incident.disruptive
        commands.append(_command(f"{'. '.join(held)} until", "agree", [str(incident.id)]))
    if incident.cause == SILENT:
        return (*commands, *_for_silent_nodes(incident))
    members = [nodes[name] for name in incident.nodes[:NODES_READ] if name in nodes]
    faults = [fault for node in members for fault in node.verdict.faults if cause_of(fault) == incident.cause]
    return (*commands, *(_for_faults(incident, faults) if faults else ()))


def _for_silent_nodes(incident: Incident) -> Iterator[NextCommand]:
    hosts, reason = f"@incident-{incident.id}", f"incident {incident.id}"
    planned = {"--for": "1d", "--reason": f"{reason}: planned work"}
    yield _command("If this is planned work", "maintenance", [hosts], planned)
    yield _command("If the nodes are retired", "forget", [hosts], {"--reason": f"{reason}: retired"})


def _for_faults(incident: Incident, faults: Sequence[Fault]) -> Iterator[NextCommand]:
    """Names the faults as their cause does: whichever GPU or port has them, and whichever check saw an Xid."""
    hosts, reason, first = f"@incident-{incident.id}", f"incident {incident.id}", faults[0]
    subject = "" if Subject.device_kind(first.subject) or first.subject == Subject.NODE else first.subject
    checks = sorted({fault.check for fault in faults})[:MAX_CHECKS]
    only = {"--code": first.code, "--subject": subject, "--for": "1d", "--reason": f"{reason}: the check misfires"}
    for check in checks:
        yield _command(f"If {check if checks[1:] else 'the check'} misfires", "silence", [hosts, check], only)
    words = ["" if first.code.startswith("xid-") else first.check, subject, first.code]
    purpose = "If the cause is mended, and the faults stay"
    yield _command(purpose, "clear", [hosts, *filter(None, words)], {"--reason": f"{reason}: mended"})


def _command(purpose: str, verb: str, arguments: Sequence[str], options: Mapping[str, str] = {}) -> NextCommand:
    given = [word for option in options.items() if option[1] for word in option]
    # A name that begins with a dash would be read as an option.
    words = [*given, "--", *arguments] if any(word.startswith("-") for word in arguments) else [*arguments, *given]
    return NextCommand(purpose=one_line(purpose), command=shlex.join(["nodevet", "fleet", verb, *map(one_line, words)]))
