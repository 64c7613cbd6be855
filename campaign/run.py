"""One run, from an empty cluster to a folder of evidence."""

import contextlib
import random
import shutil
import threading
import time
import traceback

from campaign import director, faults, upsets
from campaign.jobs import Jobs
from campaign.record import Record
from campaign.site import Site, Stuck, wait
from campaign.watch import Watch

# The soak needs processes that live through it: two agents, the first one's children, and later the hub.
LONG_LIVED = 2
ENDS_AN_AGENT = upsets.kill_agent, upsets.operator_reboot, faults.gpu_off_the_bus


def run(out, seed, minutes, nodes, sabotage):
    """With no `minutes`, the short form."""
    record, (size, at_once) = Record(out / "record.jsonl"), (6, 2) if minutes else (nodes, 1)
    with contextlib.ExitStack() as stack:
        # The short form injects no hang, and a stall of a busy machine must not pass for one.
        site = Site(stack, record, size, at_once, sabotage, "8s" if minutes else "60s")
        stack.callback(_keep, site, out)
        site.jobs, watch = Jobs(site, random.Random(f"{seed} jobs")), Watch(site)
        for rig in site.rigs[:LONG_LIVED] if minutes else ():
            rig.wear_in()
        record.add("began", seed=seed, at_once=at_once, minutes=minutes)
        plans = [_plan(seed, n, minutes) for n in range(size)] if minutes else director.tour(random.Random(seed))
        stop, finished = threading.Event(), threading.Event()
        feeder, watcher = _thread(record, site.jobs.feed, stop), _thread(record, watch.attend, finished)
        pairs = zip(site.rigs, plans[:size], strict=True)
        for thread in [_thread(record, director.direct, *pair, seed) for pair in pairs]:
            thread.join()
        record.add("ended")
        stop.set()
        feeder.join()
        with contextlib.suppress(Stuck):  # the judges name the jobs
            wait(lambda: not site.jobs.queue(), "the last jobs")
        finished.set()
        watcher.join()
        for rig in site.rigs:
            _settle(rig, watch)


def _plan(seed, number, minutes):
    began, seconds = time.monotonic(), minutes * 60
    spared = ENDS_AN_AGENT * (number < LONG_LIVED) + (upsets.kill_children,) * (number == 0)
    for episode in director.episodes(random.Random(f"{seed} {number}"), spared):
        if (gone := time.monotonic() - began) > seconds:
            return
        spare_hub = episode.upset is upsets.kill_hub and gone > seconds / 4
        yield episode._replace(upset=upsets.cut_off_hub) if spare_hub else episode


def _settle(rig, watch):
    try:
        last = rig.node.events()[-1]
        wait(lambda: watch.copy_history() or watch.has(rig.name, last), "the last event to reach the hub")
        wait(lambda: rig.stuck or not rig.is_out(), "the node to be in service at the end")
    except Exception as error:
        rig.note("stuck", why=str(error))


def _thread(record, work, *given):
    def noted():
        try:
            work(*given)
        except Exception:
            record.add("crashed", why=traceback.format_exc())

    (thread := threading.Thread(target=noted, daemon=True)).start()
    return thread


def _keep(site, out):
    for name in ("runs", "tests", "disruptions", "jobcomp", "output"):
        (out / name).write_text("".join(f"{line}\n" for line in site.cluster.lines(name)))
    shutil.copy(site.cluster.controller_log, out)
    (out / "hub.log").write_text(site.hub.log)
    for rig in site.rigs:
        (out / f"{rig.name}.log").write_text(rig.node.log)
        (rig.folder / "agent.log").unlink()  # a traceback in it is for the judges
