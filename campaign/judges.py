"""The assertions. Each yields its violations, and none takes an agent's word in its favour."""

import collections
import itertools
import math
import re

from campaign import soak

LATE_HOOK = 15  # seconds in which a hook that saw the fault may still drain for it
LAUNCH = 15  # seconds after a fault in which a job that Slurm had placed before it may still begin
REPEAT = 15  # an agent tells the same job's error only once in ten seconds
VERIFIED = ("gpu_worn", "gpu_needs_reset", "gpu_off_the_bus")  # the faults whose mending the tests must confirm
JOB_ERRORS = {"application_xid": "xid-", "job_out_of_memory": "cgroup-oom", "job_segfault": "process-crashed"}


def no_job_started_on_a_bad_node(seen):
    """The Prolog runs the checks afresh, so a fault counts as known from the moment that it was injected.

    Where Slurm ran no Prolog, it counts from the drain.
    """
    for fault in seen.faults:
        for run in seen.runs:
            if (run.what, run.node) == ("began", fault.node) and fault.time < run.time < fault.mended:
                placed, known = seen.placed(run), fault.time
                if seen.had_no_prolog(run):
                    known = next((row.time for row in seen.slurm("reason", run.node, known, fault.mended)), known)
                if not placed or placed[-1] > known or run.time > known + LAUNCH:
                    yield f"job {run.job} began on {seen.when(run)}, {run.time - fault.time:.2f}s into {fault.kind}"


def no_job_was_lost(seen):
    ended = {run.job for run in seen.runs if run.what == "ended"}
    for job in seen.noted("submitted"):
        state = seen.accounts.get(job.job, {}).get("JobState", "unfinished")
        if job.job not in ended or state != ("FAILED" if job.status else "COMPLETED"):
            last = [f"{run.what} on {seen.when(run)}" for run in seen.runs if run.job == job.job][-2:]
            yield f"job {job.job} is {state}: {', '.join(last) or 'it never ran'}"


def no_lookalike_took_a_node_out(seen):
    """Each drain must name a fault that was really there, or follow a boot."""
    for drain in seen.slurm("reason"):
        spans = [(f.injected, f.back) for f in seen.faults if f.node == drain.node and re.search(f.reason, drain.text)]
        if drain.text == "nodevet: starting":
            spans = [(span.since, span.until) for span in seen.spans("going-down", "back", drain.node)]
        elif drain.text == "nodevet: held for a test":  # the fault clears a moment before its test's hold ends
            spans = [(f.mended, f.back) for f in seen.faults if f.node == drain.node and f.kind in VERIFIED]
        explained = any(since - 0.001 <= drain.time <= until + LATE_HOOK for since, until in spans)
        if not explained and drain.text != "an operator's own":
            yield f"{seen.when(drain)} was drained for: {drain.text}"
    real = {(fault.node, fault.code) for fault in seen.faults}
    for event in seen.noted("event"):
        if (event.type, event.severity) == ("opened", "critical") and (event.node, event.code) not in real:
            yield f"{event.node} opened {event.code}, which nobody injected: {event.message}"


def no_fault_cleared_without_evidence(seen):
    for fault in seen.faults:
        drains = seen.slurm("reason", fault.node, fault.time - 0.1, fault.mended)
        if drained := next((row for row in drains if re.search(fault.reason, row.text)), None):
            for row in seen.slurm("resumed", fault.node, drained.time, fault.mended - 0.001):
                yield f"{seen.when(row)} was resumed {fault.mended - row.time:.2f}s before {fault.kind} was mended"
    for row in seen.noted("mended"):  # under an operator's drain, Slurm's log would show nothing
        if row.cleared:
            yield f"{seen.when(row)}: the fault had cleared before it was mended"


def every_repair_was_tested_alone(seen):
    for fault in (fault for fault in seen.faults if fault.kind in VERIFIED):
        back = next((row.time for row in seen.slurm("resumed", fault.node, fault.mended)), math.inf)
        if not any(test.node == fault.node and fault.mended < test.until < back for test in seen.tests):
            yield f"{seen.when(fault)}: no test ended between the mending of {fault.kind} and the resume"
    for test in seen.tests:
        for run in seen.runs:
            if run.node == test.node and run.what != "prolog" and test.time < run.time < test.until:
                yield f"job {run.job} {run.what} on {seen.when(run)}, during a test"


def no_event_was_lost_or_doubled(seen):
    """What reached the hub, against what was injected."""
    for node in sorted({row.node for row in seen.noted("injected")}):
        events = sorted(seen.noted("event", node), key=lambda event: event.id)
        for one, following in itertools.pairwise(events):
            if following.id != one.id + 1 or following.type == "gap":
                yield f"{node}: event {one.id} is followed by {following.id} ({following.type})"
        faults = [fault for fault in seen.faults if fault.node == node]
        flapped = {fault.code for fault in faults if fault.kind == "flapping"}
        for code, count in collections.Counter(fault.code for fault in faults).items():
            told = [event.type for event in events if event.code == code and event.type in ("opened", "cleared")]
            if told != ["opened", "cleared"] * (max(1, len(told) // 2) if code in flapped else count):
                yield f"{node}: {code} was injected {count} times, and told as {dict(collections.Counter(told))}"
        for row in seen.noted("injected", node):
            if row.kind == "script_job_error" and (n := sum(e.code == f"job-error-{row.serial}" for e in events)) != 1:
                yield f"{node}: job-error-{row.serial} was told {n} times"
        for kind, code in JOB_ERRORS.items():
            times = [row.time for row in seen.noted("injected", node) if row.kind == kind]
            repeats = sum(later - earlier < REPEAT for earlier, later in itertools.pairwise(times))
            told = sum(event.type == "job_error" and event.code.startswith(code) for event in events)
            if not len(times) - repeats <= told <= len(times):
                yield f"{node}: {kind} was injected {len(times)} times, and told {told} times"


def no_foreign_drain_was_touched(seen):
    for span in seen.spans("operator-drained", "operator-resumes"):
        # From Slurm's own line for it, which comes a little before the injector's.
        theirs = [row for row in seen.slurm("reason", span.node, until=span.since) if row.text == "an operator's own"]
        for what in ("reason", "resumed"):
            for row in seen.slurm(what, span.node, theirs[-1].time, span.until - 0.001):
                yield f"{seen.when(row)}, under an operator's drain: {what} {row.text}"


def no_permit_cap_was_exceeded(seen):
    """A node must hold its permit at least from its first eviction, reset or reboot until it is mended."""
    held = []
    for fault in seen.faults:
        asked = [row for row in seen.disruptions if row.node == fault.node and fault.time < row.time < fault.mended]
        if fault.kind not in ("gpu_needs_reset", "gpu_off_the_bus"):
            asked = [row for row in asked if row.what != "reboot"]  # an operator's
        if not asked:
            continue
        held.append((first := min(asked, key=lambda row: row.time), fault.mended))
        for span in seen.spans("no-hub", "hub-again", fault.node):
            if span.since < fault.injected < first.time < span.until:
                yield f"{seen.when(first)}: {first.what} with no hub"
    for row in seen.disruptions:
        spans = [(fault.injected, fault.back) for fault in seen.faults if fault.node == row.node]
        if row.what != "reboot" and not any(since <= row.time <= until for since, until in spans):
            yield f"{seen.when(row)}: {row.what}, with no fault"
    for first, _ in held:
        holders = sorted({other.node for other, until in held if other.time <= first.time < until})
        if len(holders) > seen.run.at_once:
            yield f"{seen.when(first)}: {first.what}, with {', '.join(holders)} all disrupted at once"


def every_mended_node_came_back(seen):
    for row in seen.noted("stuck"):
        yield f"{seen.when(row)}: {row.why}"
    for fault in seen.faults:
        if not seen.slurm("resumed", fault.node, fault.mended - 0.001, fault.back):
            yield f"Slurm never resumed {seen.when(fault)} after {fault.kind}"


def jobs_ran_throughout(seen):
    """Or the assertions about jobs would hold of nothing."""
    began = [run for run in seen.runs if run.what == "began"]
    idle = sorted({row.node for row in seen.noted("injected")} - {run.node for run in began})
    if not began or (idle and seen.run.minutes):  # in the short form a node may be out nearly all the time
        yield f"no job began on {', '.join(idle)}"
    half = (seen.run.time + seen.noted("ended")[0].time) / 2
    if not any(job.time > half for job in seen.noted("submitted")):
        yield "no job was submitted in the second half"


def nothing_crashed(seen):
    for log in sorted([*seen.folder.glob("*.log"), seen.folder / "output"]):
        if "Traceback" in log.read_text():
            yield f"{log.name} has a traceback"
    for row in seen.noted("crashed"):
        yield f"the campaign itself: {row.why}"


ALL = [
    no_job_started_on_a_bad_node,
    no_job_was_lost,
    no_lookalike_took_a_node_out,
    no_fault_cleared_without_evidence,
    every_repair_was_tested_alone,
    no_event_was_lost_or_doubled,
    no_foreign_drain_was_touched,
    no_permit_cap_was_exceeded,
    every_mended_node_came_back,
    jobs_ran_throughout,
    nothing_crashed,
    soak.nothing_grew,
]
