"""What a hold does to the record, the verdict and the gates' answer."""

from datetime import UTC, datetime, timedelta

import msgspec
import pytest
from msgspec.structs import replace

from nodevet import policy
from nodevet.agent.snapshot import Snapshot, decode_snapshot
from nodevet.api import wire
from nodevet.api.last_verdict import LastVerdict
from nodevet.api.privacy import public_event, public_verdict
from nodevet.checks import failed
from nodevet.jobs.answers import Obstacle
from nodevet.jobs.supervisor import is_hold
from nodevet.model import Hold, HoldKind, Verdict
from nodevet.policy import Now, Plan, Record, holds
from nodevet.schedulers.kubernetes import patches
from nodevet.schedulers.kubernetes.options import KubernetesOptions
from nodevet.schedulers.slurm.drains import STARTING, drain_reason

START = datetime.now(UTC).replace(microsecond=0)
FIRST, SECOND = "gpu:0000:3b:00", "gpu:0000:5e:00"
PLAN = Plan("gpu017", {})
TEST = Hold(kind=HoldKind.TEST, until=START + timedelta(seconds=600), by="root", reason="ticket 7")


def at(second, boot="first", step=0):
    return Now(START + timedelta(seconds=second + step), 1000 + second, boot, 1000 + second)


def held(faulty=None, plan=PLAN, **changes):
    record = policy.advance(Record(), plan, at(0)).record
    if faulty:
        record = policy.report(record, plan, at(0), failed(faulty, "bad", "it is bad"), "root").record
    return holds.begin(record, plan, at(0), replace(TEST, **changes)).record


def shown(*args, **changes):
    return policy.verdict(held(*args, **changes), PLAN)


def released_client_starts(verdict, gpu):
    """A client of 0.1.0 reads the faults, the state, `waiting_for` and `maintenance`."""
    faulty = any(fault.stops_work and fault.subject in ("node", gpu) for fault in verdict.faults)
    hidden = verdict.state == "unhealthy" and (verdict.waiting_for or verdict.maintenance)
    return not (faulty or hidden or verdict.state == "pending")


@pytest.mark.parametrize("faulty", [None, FIRST])
@pytest.mark.parametrize("subjects", [(), (SECOND,)])
def test_old_and_new_clients_refuse(faulty, subjects):
    verdict = shown(faulty, subjects=subjects)
    assert verdict.state == ("unhealthy" if faulty else "pending")
    assert not released_client_starts(verdict, SECOND) and not verdict.starting
    answer = policy.admit(verdict, [SECOND])
    assert answer.reason.startswith("held for a test") and "ticket" not in answer.reason
    assert is_hold(Obstacle(answer.reason)) and is_hold(Obstacle(f"gpu017 is {verdict.state}: {answer.reason}"))
    assert not is_hold(Obstacle("gpu017 is unhealthy: script: held for a test"))
    assert policy.may_start(verdict, ["0000:9a:00"]) == policy.may_start(verdict, ()) == bool(subjects)
    assert not policy.may_start(verdict) and not policy.evictions(verdict, [SECOND])


def test_the_hold_of_a_faulty_gpu_keeps_no_old_client_off_the_others():
    assert released_client_starts(shown(FIRST, subjects=(FIRST,)), SECOND)


def test_a_job_that_the_scheduler_has_placed_passes_only_while_the_hold_waits():
    assert policy.admit(shown(waiting=True), counted=True) and not policy.admit(shown(waiting=True))
    assert not policy.admit(shown(), counted=True)


def test_one_that_gives_way_changes_no_answer():
    verdict = shown(admits_jobs=True)
    assert (verdict.state, verdict.would_be, drain_reason(verdict)) == ("healthy", None, "")


@pytest.mark.parametrize(
    ("now", "why"),
    [(at(599), None), (at(600), "it was not renewed"), (at(5, "second"), "rebooted"), (at(5, step=86400), None)],
)
def test_it_ends_with_its_lease_or_a_boot_but_not_when_the_clock_is_set(now, why):
    record, events = policy.advance(held(), PLAN, now)
    ends = [event.message for event in events if event.code == "hold-end"]
    assert (bool(record.holds), len(ends)) == (not why, bool(why)) and all(why in each for each in ends)
    assert not any(gap.cause != "reboot" for gap in record.gaps) and not record.ended_spells


def test_a_renewal_is_no_news_and_revives_nothing():
    later = replace(TEST, until=TEST.until + timedelta(seconds=300))
    record, events = holds.update(held(), PLAN, at(300), later)
    before, after = shown(), policy.verdict(record, PLAN)
    assert (record.holds, events) == ((later,), [])
    assert drain_reason(before) == drain_reason(after) == "nodevet: held for a test"
    assert patches.health_of(before) == patches.health_of(after) == ("Unknown", "HeldForTest", "held for a test")
    assert not holds.update(held(), PLAN, at(700), later).record.holds


def test_slurm_is_not_drained_under_the_job_that_woke_the_node():
    plan = Plan("gpu017", {"slow": policy.CheckPolicy()})
    waiting, running = (policy.verdict(held(plan=plan, waiting=each), plan) for each in (True, False))
    assert (drain_reason(waiting), drain_reason(running)) == (STARTING, "nodevet: held for a test")


@pytest.mark.parametrize(
    ("options", "subjects", "tainted_gpus", "wanted"),
    [
        ({"device_plugin": True}, (), (), True),
        ({"device_plugin": True}, (FIRST,), (), False),
        ({"dra_only": True}, (FIRST,), (), True),
        ({"dra_only": True}, (FIRST,), (FIRST,), False),
        ({}, (FIRST,), (), True),
    ],
)
def test_the_node_is_tainted_unless_its_gpus_are_withheld_one_by_one(options, subjects, tainted_gpus, wanted):
    taint = patches.taint_for(shown(subjects=subjects), KubernetesOptions(**options), tainted_gpus=tainted_gpus)
    assert taint == ("nodevet.io/pending" if wanted else None)


def test_maintenance_stands_beside_a_test_and_users_read_no_note():
    record = policy.maintain(held(), PLAN, at(1), at(3600).time, "root", "ticket 8").record
    verdict = policy.verdict(record, PLAN)
    assert [hold.kind for hold in verdict.holds] == ["maintenance", "test"]
    assert b"ticket" not in msgspec.json.encode(public_verdict(verdict))
    assert public_event(holds.begin(record, PLAN, at(2), TEST).events[0]).message == "the node is held for a test"
    assert policy.verdict(holds.end(record, PLAN, at(2), HoldKind.TEST).record, PLAN).state == "pending"
    assert policy.verdict(policy.maintain(record, PLAN, at(2), at(0).time, "root").record, PLAN).state == "pending"


def test_a_record_from_before_holds_keeps_its_maintenance():
    stored = msgspec.to_builtins(Snapshot(policy.advance(Record(), PLAN, at(0)).record))
    del stored["record"]["holds"]
    stored["record"]["maintenance"] = {"until": "2999-01-01T00:00:00Z", "by": "slurm", "admits_jobs": True}
    record = decode_snapshot(msgspec.json.encode(stored)).record
    assert (record.maintenance.by, record.holds[0].admits_jobs) == ("slurm", True)
    assert decode_snapshot(msgspec.json.encode(Snapshot(record))).record.holds == record.holds


@pytest.mark.parametrize("faulty", [None, FIRST])
def test_the_last_verdict_of_a_dead_agent_holds_until_the_lease_ends(faulty):
    for until, starts in (START + timedelta(days=1), False), (START, True):
        verdict = shown(faulty)
        verdict = replace(verdict, holds=(replace(TEST, until=until),))
        assert policy.may_start(LastVerdict(verdict, 0, False, (), ()).standing(), [SECOND]) == starts


def test_a_hold_of_an_unknown_kind_keeps_work_out():
    text = msgspec.json.encode(replace(shown(FIRST), waiting_for=())).replace(b'"test"', b'"burn-in"')
    assert not policy.may_start(wire.from_json(text, Verdict), [SECOND])
