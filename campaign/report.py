"""Prints what a run did, and each assertion's violations."""

from collections import Counter

from campaign import judges, soak
from campaign.evidence import Evidence


def report(folder):
    """Returns whether every assertion held."""
    seen = Evidence(folder)
    injected, seconds = seen.noted("injected"), seen.noted("ended")[0].time - seen.run.time
    print(f"Seed {seen.run.seed}: {len(injected)} injections in {seconds:.0f} s. The evidence is in {folder}")
    for group in ("fault", "look-alike", "upset"):
        _counts(f"{group}s", (row.kind for row in injected if row.group == group))
    _counts("full disks", ("refused a write" if row.refused else "had room" for row in seen.noted("disk-full")))
    _counts("jobs", (account["JobState"] for account in seen.accounts.values()))
    _counts("lines from jobs", (run.what for run in seen.runs))
    began = [run for run in seen.runs if run.what == "began"]
    _counts("starts", ("with no Prolog" if seen.had_no_prolog(run) else "after a Prolog" for run in began))
    _counts("disruptions", (row.what for row in seen.disruptions))
    _counts("events", (event.type for event in seen.noted("event")))
    for name, measure, early, late in soak.medians(seen):
        print(f"  {name} {measure}: {early:g}, then {late:g}")
    held = True
    for judge in judges.ALL:
        if judge is soak.nothing_grew and seen.run.minutes < soak.SHORTEST:
            continue
        violations = list(judge(seen))
        held = held and not violations
        print("FAILED" if violations else "ok    ", judge.__name__.replace("_", " "))
        for violation in violations:
            print(f"         {violation}")
    return held


def _counts(title, words):
    counts = Counter(words)
    print(f"  {counts.total()} {title}: {', '.join(f'{word} {n}' for word, n in sorted(counts.items()))}")
