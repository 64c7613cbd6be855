"""Assertions about what nodevet wrote: the hub's history, and the logs."""

import collections
import itertools

REPEAT = 15  # an agent tells the same job's error only once in ten seconds
JOB_ERRORS = {"application_xid": "xid-", "job_out_of_memory": "cgroup-oom", "job_segfault": "process-crashed"}


def no_event_was_lost_or_doubled(seen):
    """What reached the hub, against what was injected."""
    for node in seen.names:
        events = sorted(seen.noted("event", node), key=lambda event: event.id)
        for one, following in itertools.pairwise(events):
            if following.id != one.id + 1 or following.type == "gap":
                yield f"{node}: event {one.id} is followed by {following.id} ({following.type})"
        yield from _judge_faults(seen, node, events)
        yield from _judge_job_errors(seen, node, events)


def _judge_faults(seen, node, events):
    """Each opens and clears once, and once more where an operator cleared it too soon or set it aside."""
    faults, due = [fault for fault in seen.faults if fault.node == node], collections.defaultdict(list)
    for fault in faults:
        again = [row.after for row in seen.noted("opens-again", node) if row.serial == fault.serial]
        due[fault.code] += [word for end in (*again, "cleared") for word in ("opened", end)]
    due |= {row.code: ["opened", "cleared"] for row in seen.noted("misfire") if node in row.nodes}
    flapped = {fault.code for fault in faults if fault.kind == "flapping"}
    for code, words in due.items():
        told = [event.type for event in events if event.code == code and event.type in ("opened", "cleared", "retired")]
        flaps = ["opened", "cleared"] * ((len(told) - len(words)) // 2) if code in flapped else []
        if told != flaps + words:
            yield f"{node}: {code} was told as {_count(told)}, not {_count(words)}"


def _count(words):
    return dict(collections.Counter(words))


def _judge_job_errors(seen, node, events):
    for row in seen.noted("injected", node):
        if row.kind == "script_job_error" and (n := sum(e.code == f"job-error-{row.serial}" for e in events)) != 1:
            yield f"{node}: job-error-{row.serial} was told {n} times"
    for kind, code in JOB_ERRORS.items():
        times = [row.time for row in seen.noted("injected", node) if row.kind == kind]
        repeats = sum(later - earlier < REPEAT for earlier, later in itertools.pairwise(times))
        told = sum(event.type == "job_error" and event.code.startswith(code) for event in events)
        if not len(times) - repeats <= told <= len(times):
            yield f"{node}: {kind} was injected {len(times)} times, and told {told} times"


def nothing_crashed(seen):
    for log in sorted([*seen.folder.glob("*.log"), seen.folder / "output"]):
        if "Traceback" in log.read_text(errors="replace"):
            yield f"{log.name} has a traceback"
    for row in seen.noted("crashed"):
        yield f"the campaign itself: {row.why}"
