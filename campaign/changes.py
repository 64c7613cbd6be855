"""What an operator does to a node that has faults, or is about to. Each is a context, like an upset."""

import contextlib
import signal
import time

from agents import toml

from campaign import faults, holds
from campaign.waiting import wait

MISTAKES = "[checks.half\n", "[agent]\nmodee = 1\n", '[checks.new]\nkind = "no_such_kind"\n'


def _checks(rig, kinds):
    return [rig.node.name_of(check) for kind in kinds for check in faults.CHECKS[kind]]


def _tables(rig, kinds, **options):
    return toml({f"checks.{check}": options for check in _checks(rig, kinds) if check != "operator"})


def _load(rig, dice, outcome="reloaded"):
    """By a reload, or now and then by a restart."""
    if dice.random() < 0.25 and not rig.long_lived:
        rig.restart(dice.choice([signal.SIGTERM, signal.SIGKILL]))
    else:
        rig.node.reload(outcome)


@contextlib.contextmanager
def _pushed(rig, text):
    rig.node.push(text)
    rig.node.reload()
    yield
    rig.node.push(None)
    rig.node.reload()


@contextlib.contextmanager
def _overriding(outage, kinds, override):
    """The context `override` keeps the faults of these kinds from stopping work. Any other keeps the node out."""
    rig, whole = outage.rig, len(kinds) == len(outage.kinds)
    if whole:
        outage.hurt_jobs(False)
        if outage.faults:
            rig.await_no_jobs()  # those that were hit already
        rig.note("lifting", job_may_start=True)
    with override:
        if whole:
            rig.await_service()
            rig.note("lifted")
        early = not outage.faults
        yield
        if early:
            outage.await_faults()
        time.sleep(outage.dice.uniform(0.5, 1.5))
        if whole:
            job = rig.site.jobs.submit_to(rig, seconds=0.1)
            wait(lambda: not rig.site.jobs.state(job), "a job to run beside the overridden faults")
            rig.note("restoring")
    if whole:
        rig.note("restored")
        outage.hurt_jobs(True)


def _choose(outage):
    """The kinds to override: all, or one of several that are open."""
    return [outage.dice.choice(outage.kinds)] if outage.faults and outage.dice.random() < 0.5 else outage.kinds


def _note_retired(outage, kinds):
    for fault in outage.faults:
        if fault.kind in kinds:
            outage.rig.note("opens-again", serial=fault.serial, after="retired")


@contextlib.contextmanager
def reload(rig, dice, outage):
    """Several in a row. Each makes the checks anew, as it changes one of their options."""
    for _ in range(dice.randint(1, 3)):
        for check in ("probe", "scratch", "gpu"):
            rig.node.checks[check]["every"] = f"{dice.randint(900, 1100)}ms"
        rig.node.reload()
    yield


@contextlib.contextmanager
def rename(rig, dice, outage):
    """The new names stay until the next rename."""
    rig.node.renamed ^= {check for kind in outage.kinds for check in faults.CHECKS[kind]} - {"operator"}
    _load(rig, dice)
    yield


@contextlib.contextmanager
def bad_push(rig, dice, outage):
    """The file has a mistake, after tables that would turn the faults' checks off."""
    rig.node.push(_tables(rig, outage.kinds, enabled=False) + dice.choice(MISTAKES))
    _load(rig, dice, "reload-failed")
    yield
    outage.await_drain()
    rig.node.push(None)
    rig.node.reload()


@contextlib.contextmanager
def override_elsewhere(rig, dice, outage):
    """It is for other hosts, so it changes nothing here."""
    with _pushed(rig, _tables(rig, outage.kinds, hosts=f"n*!{rig.name}", severity="warning")):
        yield
        outage.await_drain()
        time.sleep(dice.uniform(0.5, 1.5))


def lower_severity(rig, dice, outage):
    kinds = _choose(outage)
    return _overriding(outage, kinds, _pushed(rig, _tables(rig, kinds, hosts=rig.name, severity="warning")))


def ignore_code(rig, dice, outage):
    _note_retired(outage, kinds := _choose(outage))
    chosen = [fault for fault in outage.faults if fault.kind in kinds]
    tables = {f"checks.{check}.codes": {f.expected.code: "ignore"} for f in chosen for check in _checks(rig, [f.kind])}
    return _overriding(outage, kinds, _pushed(rig, toml(tables)))


def disable_check(rig, dice, outage):
    """A fault that waits for a repair or an operator goes on stopping work."""
    kinds = _choose(outage)
    _note_retired(outage, polled := [kind for kind in kinds if kind in faults.POLLED])

    @contextlib.contextmanager
    def disabled():
        with _pushed(rig, _tables(rig, kinds, enabled=False)):
            yield
        rig.node.client.run()  # a check that is back decides whether its fault still holds

    return _overriding(outage, polled, disabled())


def silence(rig, dice, outage):
    kinds = _choose(outage)

    @contextlib.contextmanager
    def silenced():
        for check in _checks(rig, kinds):
            rig.node.client.silence(check, rig.time_in(1), reason="the campaign")
        yield
        for check in _checks(rig, kinds):
            rig.node.client.silence(check, None)

    return _overriding(outage, kinds, silenced())


def observe(rig, dice, outage):
    return _overriding(outage, outage.kinds, _pushed(rig, toml({"agent": {"mode": "observe"}})))


@contextlib.contextmanager
def maintenance(rig, dice, outage):
    """An operator waits for the jobs before the work that breaks something. Over an open fault, a reset may be on."""
    with holds.in_maintenance(rig, await_jobs=not outage.faults):
        yield
        time.sleep(dice.uniform(0.5, 2))


@contextlib.contextmanager
def clear_too_soon(rig, dice, outage):
    """Of what is still broken. Slurm may be told to resume until the next poll, but no Prolog may pass."""
    fault = dice.choice([fault for fault in outage.faults if fault.kind in faults.POLLED])
    lapses = len(outage.faults) == 1 and fault.kind is not faults.gpu_link_down  # lost hardware opens again at once
    rig.note("opens-again", serial=fault.serial, after="cleared")
    if lapses:
        rig.note("lifting", job_may_start=False)
    rig.node.client.clear(fault.expected.code)
    outage.await_faults()
    rig.has_looked()
    if lapses:
        rig.note("restored")
    yield


OVERRIDES = [lower_severity, ignore_code, disable_check, silence, observe]  # each can put a bad node into service
ALL = [reload, rename, bad_push, override_elsewhere, *OVERRIDES, maintenance, clear_too_soon]
