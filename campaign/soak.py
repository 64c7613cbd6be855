"""Whether the long-lived processes stay flat: the last quarter of the run against the time just before its middle."""

import statistics

from campaign import storms
from campaign.rig import HISTORY
from nodevet.policy.opening import MAX_FAULTS
from nodevet.policy.spells import MAX_SPELLS

LONG_LIVED = 2  # the first nodes, whose agents are never ended
WATCHED = "hub", "n1", "n2"  # another agent may live as long by chance, but its lists were not filled beforehand
SHORTEST = 10  # minutes; before half of that, the stores have not reached their limits
# How much a median may rise: a share of itself, and an amount. Memory and stores are in KiB.
ALLOWED = {"memory": (0.05, 0), "descriptors": (0, 3), "children": (0, 1), "store": (0.1, 16)}
ALLOWED |= {"memory_of_children": (0.05, 0), "descriptors_of_children": (0, 3)}


def wear_in(rig):
    """Fills the agent's lists of ended faults and of events, which would reach their limits only late."""
    rig.long_lived = True
    for number in range(MAX_SPELLS):
        rig.node.client.report(f"a fault from before the run, about as long as the others: number {number}")
        rig.node.client.clear("operator")
    storms.log_storm(rig, None, 0)
    for _ in range(HISTORY // (2 * MAX_FAULTS) + 1):
        storms.script_storm(rig, None, 0)
        rig.run_check("noise")
        rig.noise.mend()
        rig.run_check("noise")
    rig.has_looked()
    rig.await_service()
    rig.earlier_events = rig.node.events()[-1].id


def medians(seen):
    """For each process that lived through both: its name, a measure, and that measure early and late."""
    seconds = seen.run.minutes * 60
    for name in WATCHED if seen.run.minutes >= SHORTEST else ():
        early, late = (
            [row for row in seen.noted("sample", name) if since < (row.time - seen.run.time) / seconds < until]
            for since, until in ((0.35, 0.5), (0.75, 1))
        )
        if early and late and early[0].pid == late[-1].pid:
            for measure in ALLOWED:
                if name != "n1" and measure.endswith("_of_children"):
                    continue  # only its children are never killed
                yield name, measure, *(_median(rows, measure) for rows in (early, late))


def _median(rows, measure):
    if measure.endswith("_of_children"):  # not while a script runs
        rows = [row for row in rows if row.children == statistics.mode(each.children for each in rows)]
    values = sorted(vars(row)[measure] for row in rows)
    if measure == "descriptors":  # each script that runs takes several, but only a leak raises the lower half
        values = values[: len(values) // 2 + 1]
    return statistics.median(values)


def nothing_grew(seen):
    rows = list(medians(seen))
    if seen.run.minutes >= SHORTEST and set(WATCHED) != {row[0] for row in rows}:
        yield "a process that should have lived through the soak did not"
    for name, measure, early, late in rows:
        share, amount = ALLOWED[measure]
        if late > early * (1 + share) + amount:
            yield f"{name}: {measure} grew from {early:g} to {late:g}"
