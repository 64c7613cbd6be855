"""Assertions about the hub's limits, from Slurm's log and from the programs that evict, reset and reboot."""

import re

from campaign.judges.drains import LATE_HOOK

REPAIRED = ("gpu_needs_reset", "gpu_off_the_bus")


def _find_permits(seen, outage):
    """The first disruption under each permit, and until when at least the node held that."""
    asked = sorted((row for row in seen.disruptions if row.node == outage.node), key=lambda row: row.time)
    if not any(fault.kind in REPAIRED for fault in outage.faults):
        asked = [row for row in asked if row.what != "reboot"]  # an operator's
    edges = [outage.time, *(edge for lift in outage.lifts for edge in (lift.since, lift.until)), outage.mended]
    for since, until in zip(edges[::2], edges[1::2], strict=True):  # a permit ends when the node is in service
        if first := next((row for row in asked if since < row.time < until), None):
            yield first, until


def no_permit_cap_was_exceeded(seen):
    """A node must hold its permit at least from its first eviction, reset or reboot until it is mended."""
    held = []
    for outage in seen.outages:
        held += (permits := list(_find_permits(seen, outage)))
        away = seen.spans("no-hub", "hub-again", outage.node) + seen.spans("no-database", "database-again", outage.node)
        for first, _ in permits:
            if any(span.since < outage.injected < first.time < span.until for span in away):
                yield f"{seen.when(first)}: {first.what} with no hub, or no database"
    for row in seen.disruptions:
        spans = [(outage.injected, outage.back) for outage in seen.outages if outage.node == row.node]
        if row.what != "reboot" and not any(since <= row.time <= until for since, until in spans):
            yield f"{seen.when(row)}: {row.what}, with no fault"
    for first, _ in held:
        holders = sorted({other.node for other, until in held if other.time <= first.time < until})
        if len(holders) > seen.run.at_once:
            yield f"{seen.when(first)}: {first.what}, with {', '.join(holders)} all disrupted at once"


def no_incident_was_acted_on_unagreed(seen):
    for span in seen.spans("paused", "agreeing"):
        for row in seen.disruptions:
            if span.since < row.time < span.until:
                yield f"{seen.when(row)}: {row.what}, before the operator agreed"


def just_max_out_nodes_went_out(seen):
    """For a misfire, and all once the operator has agreed. A node with broken hardware doesn't count."""

    def has_own_fault(drain):
        return any(o.node == drain.node and o.injected < drain.time < o.back + LATE_HOOK for o in outages)

    for span, end in zip(seen.spans("misfire", "misfire-over"), seen.noted("misfire-ends"), strict=False):
        outages = [outage for outage in seen.outages if span.since < outage.time < end.time]
        drains = [row for row in seen.slurm("reason", None, span.since, span.until) if re.search(span.reason, row.text)]
        out = sorted({row.node for row in drains if row.time < end.time and not has_own_fault(row)})
        if len(out) != min(seen.run.max_out, len(span.nodes)):
            yield f"{seen.when(span)}: a misfire took out {', '.join(out) or 'none'}, with max_out {seen.run.max_out}"
        if end.agreed and (left := set(span.nodes) - {row.node for row in drains}):
            yield f"{seen.when(end)}: the operator agreed, but {', '.join(sorted(left))} stayed in"
