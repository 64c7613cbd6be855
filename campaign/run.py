"""One run, from an empty cluster to a folder of evidence."""

import contextlib
import random
import shutil
import threading
import time
import traceback

from campaign import director, fleet, plans, soak, upsets
from campaign.jobs import Jobs
from campaign.record import Record
from campaign.site import Site
from campaign.waiting import Stuck, wait
from campaign.watch import Watch

ROUND = 180  # seconds of episodes, after which something hits all nodes


def run(out, setup):
    record = Record(out / "record.jsonl")
    with contextlib.ExitStack() as stack:
        site = Site(stack, record, setup)
        stack.callback(_keep, site, out)
        site.jobs, watch = Jobs(site, random.Random(f"{setup.seed} jobs")), Watch(site)
        if setup.minutes >= soak.SHORTEST:
            _in_parallel(record, [(soak.wear_in, rig) for rig in site.rigs[: soak.LONG_LIVED] if not rig.old])
        old = [rig.name for rig in site.rigs if rig.old]
        record.add("began", **setup._asdict() | {"old": old}, at_once=setup.at_once, max_out=setup.max_out)
        stop, finished = threading.Event(), threading.Event()
        feeder, watcher = _thread(record, site.jobs.feed, stop), _thread(record, watch.attend, finished)
        (_long_form if setup.minutes else _short_form)(site, setup)
        record.add("ended")
        stop.set()
        feeder.join()
        with contextlib.suppress(Stuck):  # the judges name the jobs
            wait(lambda: not site.jobs.queue(), "the last jobs")
        finished.set()
        watcher.join()
        for rig in site.rigs:
            _settle(rig, watch)


def _short_form(site, setup):
    pairs = zip(site.rigs, plans.tour(random.Random(setup.seed)), strict=False)
    _in_parallel(site.record, [(director.direct, rig, enumerate(plan), setup.seed) for rig, plan in pairs])
    if setup.nodes > 1:
        _hit_all(site, fleet.misfire, random.Random(setup.seed))


def _long_form(site, setup):
    began, seconds, dice = time.monotonic(), setup.minutes * 60, random.Random(f"{setup.seed} fleet")
    drawn = {rig: plans.episodes(random.Random(f"{setup.seed} {rig.name}"), rig, setup) for rig in site.rigs}
    numbered = {rig: enumerate(episodes) for rig, episodes in drawn.items()}

    def until(rig, end):
        while time.monotonic() < end:
            number, episode = next(numbered[rig])
            late = setup.minutes >= soak.SHORTEST and time.monotonic() > began + seconds / 4
            spare_hub = episode.upset is upsets.kill_hub and late  # for the soak
            yield number, episode._replace(upset=upsets.cut_off_hub) if spare_hub else episode

    for kind in plans.on_all_nodes(dice, setup):
        end, rigs = min(time.monotonic() + ROUND, began + seconds), [rig for rig in site.rigs if not rig.stuck]
        _in_parallel(site.record, [(director.direct, rig, until(rig, end), setup.seed) for rig in rigs])
        _hit_all(site, kind, dice)
        if time.monotonic() > began + seconds or all(rig.stuck for rig in site.rigs):
            return


def _hit_all(site, kind, dice):
    if any(rig.stuck for rig in site.rigs):
        return
    site.record.add("injected", kind=kind.__name__)
    try:
        kind(site, dice)
    except Exception as error:
        site.record.add("stuck", "all nodes", why=str(error) if isinstance(error, Stuck) else traceback.format_exc())
        for rig in site.rigs:
            rig.stuck = True


def _settle(rig, watch):
    try:
        last = rig.node.events()[-1]
        wait(lambda: watch.has(rig.name, last) or watch.copy_history(), "the last event to reach the hub")
        wait(lambda: rig.stuck or not rig.is_out(), "the node to be in service at the end")
    except Exception as error:
        rig.note("stuck", why=str(error))


def _in_parallel(record, calls):
    for thread in [_thread(record, *call) for call in calls]:
        thread.join()


def _thread(record, work, *given):
    def noted():
        try:
            work(*given)
        except Exception:
            record.add("crashed", why=traceback.format_exc())

    (thread := threading.Thread(target=noted, daemon=True)).start()
    return thread


def _keep(site, out):
    for name in ("runs", "refusals", "tests", "disruptions", "jobcomp", "output"):
        (out / name).write_text("".join(f"{line}\n" for line in site.cluster.lines(name)))
    for log in site.cluster.controller_log.parent.glob("n*.log"):
        shutil.copy(log, out / f"slurmd-{log.name}")
    shutil.copy(site.cluster.controller_log, out)
    (out / "hub.log").write_text(site.hub.log)
    for rig in site.rigs:
        (out / f"{rig.name}.log").write_text(rig.node.log)
        (rig.folder / "agent.log").unlink()  # a traceback in it is for the judges
