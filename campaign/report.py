"""Prints what a run did, what it never did, and each assertion's violations."""

import textwrap
from collections import Counter

from campaign import judges, kinds, soak
from campaign.evidence import Evidence

AT_ONCE = {1: "one fault", 2: "two faults at once", 3: "three faults at once"}


def report(folder):
    """Returns whether every assertion held."""
    seen = Evidence(folder)
    injected, seconds = seen.noted("injected"), seen.noted("ended")[0].time - seen.run.time
    where = f"{seen.run.nodes} nodes, {seen.run.database}"
    print(f"Seed {seen.run.seed}, {where}: {len(injected)} injections in {seconds:.0f} s. The evidence is in {folder}")
    for title, group in kinds.GROUPS.items():
        names = {kind.__name__ for kind in group}
        _counts(title, (row.kind for row in injected if row.kind in names))
    _counts("outages", (AT_ONCE[len(outage.faults)] for outage in seen.outages))
    _counts("injections on 0.1.0", (row.node for row in injected if row.node in seen.run.old))
    _counts("full disks", ("refused a write" if row.refused else "had room" for row in seen.noted("disk-full")))
    _counts("jobs", (account["JobState"] for account in seen.accounts.values()))
    _counts("lines from jobs", (run.what for run in seen.runs))
    _counts("lines from jobs on two nodes", (run.what for run in _of_two_nodes(seen)))
    _counts(
        "starts", ("with no Prolog" if seen.had_no_prolog(run) else "after a Prolog" for run in seen.lines("began"))
    )
    _counts("Prologs that refused a job", (row.node for row in seen.refusals))
    _counts("tests", ("passed" if test.passed else "cut short" for test in seen.tests))
    _counts("disruptions", (row.what for row in seen.disruptions))
    _counts("events", (event.type for event in seen.noted("event")))
    for name, measure, early, late in soak.medians(seen):
        print(f"  {name} {measure}: {early:g}, then {late:g}")
    _wrap(f"Never happened: {', '.join(missing)}" if (missing := _find_missing(seen)) else "Every kind happened", "")
    held = True
    for judge in judges.ALL:
        if judge is soak.nothing_grew and seen.run.minutes < soak.SHORTEST:
            continue
        violations = list(judge(seen))
        held = held and not violations
        print("FAILED" if violations else "ok    ", judge.__name__.replace("_", " ").replace("max out", "max_out"))
        for violation in violations:
            print(f"         {violation}")
    return held


def _of_two_nodes(seen):
    wide = {job.job for job in seen.noted("submitted") if job.nodes > 1}
    return [run for run in seen.runs if run.job in wide]


def _find_missing(seen):
    happened = {row.kind for row in seen.noted("injected")} | {AT_ONCE[len(each.faults)] for each in seen.outages}
    missing = [name for name in (*kinds.NAMES, *AT_ONCE.values()) if name not in happened]
    missing += [] if any(run.what == "hit" for run in _of_two_nodes(seen)) else ["a fault under a job on two nodes"]
    return missing + ([] if seen.run.old else ["a node of 0.1.0"])


def _counts(title, words):
    if counts := Counter(words):
        _wrap(f"{counts.total()} {title}: {', '.join(f'{word} {n}' for word, n in sorted(counts.items()))}", "  ")


def _wrap(text, indent):
    print(textwrap.fill(text, 120, initial_indent=indent, subsequent_indent=" " * 6))
