"""Assertions about when nodes went out and came back, from Slurm's log."""

import math
import re

LATE_HOOK = 15  # seconds in which a hook that saw the fault may still drain for it
VERIFIED = ("gpu_worn", "gpu_needs_reset", "gpu_off_the_bus")  # the faults whose mending the tests must confirm
# Our reasons that name no fault, and the notes after which each may be shown until the node is back.
_HOLDS = {
    "nodevet: starting": ("going-down", "maintenance-ends"),
    "nodevet: in maintenance": ("maintenance-asked",),
    "nodevet: held for a test": ("test-asked",),
}


def _find_causes(seen, drain):
    """The spans of time in which the drain's reason was true."""
    faults = [fault for fault in seen.faults if fault.node == drain.node]
    spans = [(fault.injected, fault.back) for fault in faults if re.search(fault.reason, drain.text)]
    others = [span for first in _HOLDS.get(drain.text, ()) for span in seen.spans(first, "back", drain.node)]
    others += [span for span in seen.spans("misfire", "misfire-over") if re.search(span.reason, drain.text)]
    if drain.text == "nodevet: held for a test":  # the fault clears a moment before its test's hold ends
        spans += [(fault.mended, fault.back) for fault in faults if fault.kind in VERIFIED]
    return spans + [(span.since, span.until) for span in others]


def no_lookalike_took_a_node_out(seen):
    """Each drain must name a fault or a hold that was really there, or follow a boot."""
    for drain in seen.slurm("reason"):
        explained = any(since - 0.001 <= drain.time <= until + LATE_HOOK for since, until in _find_causes(seen, drain))
        if not explained and drain.text != "an operator's own":
            yield f"{seen.when(drain)} was drained for: {drain.text}"
    real = {(fault.node, fault.code) for fault in seen.faults}
    real |= {(node, row.code) for row in seen.noted("misfire") for node in row.nodes}
    for event in seen.noted("event"):
        if (event.type, event.severity) == ("opened", "critical") and (event.node, event.code) not in real:
            yield f"{event.node} opened {event.code}, which nobody injected: {event.message}"


def every_fault_kept_its_node_out(seen):
    """Whatever came before, beside or over a fault, the node is drained when that fault is mended."""
    for fault in seen.faults:
        if not seen.is_drained(fault.node, fault.mended - 0.001):
            yield f"{seen.when(fault)} got {fault.kind}, and was in service when that was to be mended"


def no_fault_cleared_without_evidence(seen):
    for outage in seen.outages:
        drains = seen.slurm("reason", outage.node, outage.time - 0.1, outage.mended)
        out = [row.time for row in drains if re.search(outage.reason, row.text)]
        out += [row.time for row in seen.noted("maintenance-ends", outage.node) if row.time > outage.time]
        for row in seen.slurm("resumed", outage.node, min(out, default=math.inf), outage.mended - 0.001):
            if not any(lift.since - 0.001 < row.time < lift.until for lift in outage.lifts):
                yield f"{seen.when(row)} was resumed {outage.mended - row.time:.2f}s before {outage.kind} was mended"
    for row in seen.noted("mended"):  # under another fault's drain or an operator's, Slurm's log would show nothing
        if row.cleared:
            yield f"{seen.when(row)}: the fault had cleared before it was mended"


def no_overridden_fault_stopped_work(seen):
    """In observe mode, or with its faults lowered or silenced, a node takes jobs and nothing is done to it."""
    for outage in seen.outages:
        for lift in (lift for lift in outage.lifts if lift.job_may_start):
            since, until = seen.next("lifted", lift), seen.next("restoring", lift)
            if not any(since < run.time < until for run in seen.lines("began", outage.node)):
                yield f"{seen.when(lift)} took no job, though {outage.kind} was overridden"
            for row in seen.slurm("reason", outage.node, since, until - 0.001):
                if re.search(outage.reason, row.text):
                    yield f"{seen.when(row)} was drained, though {outage.kind} was overridden"
            for row in seen.refusals:
                if row.node == outage.node and since < row.time < row.until < until:
                    yield f"the Prolog refused job {row.job} on {seen.when(row)}, though {outage.kind} was overridden"
            for row in seen.disruptions:
                if row.node == outage.node and since < row.time < until:
                    yield f"{seen.when(row)}: {row.what}, though {outage.kind} was overridden"


def every_repair_was_tested(seen):
    for fault in seen.faults:
        if fault.kind in VERIFIED and fault.node not in seen.run.old:
            back = next((row.time for row in seen.slurm("resumed", fault.node, fault.mended)), math.inf)
            if not any(
                test.node == fault.node and test.passed and fault.mended < test.until < back for test in seen.tests
            ):
                yield f"{seen.when(fault)}: no test passed between the mending of {fault.kind} and the resume"


def no_foreign_drain_was_touched(seen):
    for span in seen.spans("operator-drained", "operator-resumes"):
        # From Slurm's own line for it, which comes a little before the injector's.
        theirs = [row for row in seen.slurm("reason", span.node, until=span.since) if row.text == "an operator's own"]
        for what in ("reason", "resumed"):
            for row in seen.slurm(what, span.node, theirs[-1].time, span.until - 0.001):
                yield f"{seen.when(row)}, under an operator's drain: {what} {row.text}"


def every_mended_node_came_back(seen):
    for row in seen.noted("stuck"):
        yield f"{seen.when(row)}: {row.why}"
    for outage in seen.outages:
        if not seen.slurm("resumed", outage.node, outage.mended - 0.001, outage.back):
            yield f"Slurm never resumed {seen.when(outage)} after {outage.kind}"
