"""Assertions about jobs, from their own lines and Slurm's log and accounts."""

import collections
import itertools

LAUNCH = 15  # seconds after a node is closed in which a job that Slurm had placed before may still begin


def _late_starts(seen, node, since, until):
    """The jobs that began on a node that was closed. Where Slurm ran no Prolog, it is closed from its drain."""
    for run in seen.lines("began", node):
        if since < run.time < until:
            placed, known = seen.placed(run), since
            if seen.had_no_prolog(run):
                known = next((row.time for row in seen.slurm("reason", node, since, until)), since)
            if not placed or placed[-1] > known or run.time > known + LAUNCH:
                yield run


def no_job_started_on_a_bad_node(seen):
    """The Prolog runs the checks afresh, so a fault counts from its injection, and also straight after a `clear`."""
    for outage in seen.outages:
        edges = [
            edge for lift in outage.lifts for edge in (lift.since, lift.until if lift.job_may_start else lift.since)
        ]
        edges = [outage.time, *edges, outage.mended]
        for since, until in zip(edges[::2], edges[1::2], strict=True):
            for run in _late_starts(seen, outage.node, since, until):
                yield f"job {run.job} began on {seen.when(run)}, {run.time - outage.time:.2f}s into {outage.kind}"


def no_job_was_lost(seen):
    ended = collections.Counter(run.job for run in seen.lines("ended"))
    for job in seen.noted("submitted"):
        state = seen.accounts.get(job.job, {}).get("JobState", "unfinished")
        if ended[job.job] < job.nodes or state != ("FAILED" if job.status else "COMPLETED"):
            last = [f"{run.what} on {seen.when(run)}" for run in seen.runs if run.job == job.job][-2 * job.nodes :]
            yield f"job {job.job} is {state}: {', '.join(last) or 'it never ran'}"


def every_job_on_two_nodes_was_moved(seen):
    """After a fault hit either rank, both began again."""
    wide = {job.job for job in seen.noted("submitted") if job.nodes > 1}
    for hit in (run for run in seen.lines("hit") if run.job in wide):
        if sum(run.job == hit.job and run.time > hit.time for run in seen.lines("began")) < 2:
            yield f"job {hit.job} was hit on {seen.when(hit)}, and did not run again"


def _stays(seen):
    """Each time that a job ran on a node. One that was killed wrote no last line, so only its start counts."""
    lines = collections.defaultdict(list)
    for run in seen.runs:
        if run.what != "prolog":
            lines[run.node, run.job].append(run)
    stays = collections.defaultdict(list)
    for (node, _), runs in lines.items():
        for run, following in itertools.zip_longest(runs, runs[1:]):
            if run.what == "began":
                stays[node].append((run, following.time if following and following.what != "began" else run.time))
    return stays


def no_job_ran_under_a_hold(seen):
    """None beside a test. None starts in maintenance, and none runs once the agent has said that the last has ended."""
    stays = _stays(seen)
    empty = [(test.node, test.time, test.until, "a test") for test in seen.tests]
    empty += [(s.node, s.since, s.until, "maintenance") for s in seen.spans("maintenance-idle", "maintenance-ends")]
    for node, since, until, what in empty:
        for run, ended in stays[node]:
            if run.time < until and ended > since:
                yield f"job {run.job}, which began on {seen.when(run)}, ran during {what}"
    for span in seen.spans("maintenance-began", "maintenance-ends"):
        for run in _late_starts(seen, span.node, span.since, span.until):
            yield f"job {run.job} began on {seen.when(run)}, in maintenance"


def jobs_ran_throughout(seen):
    """Or the assertions about jobs would hold of nothing."""
    idle = [name for name in seen.names if not seen.lines("began", name)]
    if not seen.lines("began") or (idle and seen.run.minutes):  # in the short form a node may be out nearly always
        yield f"no job began on {', '.join(idle)}"
    half = (seen.run.time + seen.noted("ended")[0].time) / 2
    if not any(job.time > half for job in seen.noted("submitted")):
        yield "no job was submitted in the second half"
