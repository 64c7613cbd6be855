"""The rules hold in any order of findings, boots, restarts and silences."""

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from timeline import GPU0, Node, deep, finding, terms

findings = st.builds(
    finding,
    st.sampled_from(["pass", "pass", "fail", "fail", "warn", "unknown", "skip"]),
    st.sampled_from(["node", GPU0]),
    st.sampled_from(["x", "y"]),
    st.sampled_from(["investigate", "investigate", "reset_gpu", "reboot", "replace", "restart_job"]),
    st.sampled_from([None, None, "GPU-a", "GPU-b"]),
)
sightings = st.tuples(st.just("sees"), st.sampled_from(["a", "b", "diag"]), findings)
others = st.sampled_from([("waits",), ("reboots",), ("silences", "a", 40)])
steps = st.lists(
    st.tuples(st.sampled_from([0, 1, 30, 400]), st.one_of(sightings, sightings, others)), min_size=8, max_size=40
)
seeded = settings(max_examples=80, derandomize=True, database=None, deadline=None)


def new_node(**options):
    return Node(a=terms(), b=terms(fail_after=2, recover_after=2, fail_for=1), diag=deep(), boot_grace=20, **options)


def take(node, pause, step):
    return getattr(node.at(node.second + pause), step[0])(*step[1:])


def by_key(verdict):
    return {(fault.check, fault.subject, fault.code): fault for fault in verdict.faults}


@seeded
@given(steps)
def test_a_restart_at_any_moment_changes_nothing(steps):
    steady, restarted = new_node(), new_node()
    for step in steps:
        take(steady, *step)
        take(restarted, *step)
        restarted.restarts()
        assert replace(restarted.verdict, checks=()) == replace(steady.verdict, checks=())
    assert restarted.events == steady.events


@seeded
@given(steps)
def test_the_history_accounts_for_exactly_the_open_faults(steps):
    node, opened = new_node(), set()
    for step in steps:
        take(node, *step)
    for event in node.events:
        key = event.check, event.subject, event.code
        if event.type in ("opened", "changed", "cleared"):
            assert (key in opened) == (event.type != "opened")
            (opened.remove if event.type == "cleared" else opened.add)(key)
    assert opened == by_key(node.verdict).keys()


@seeded
@given(steps)
def test_faults_open_and_clear_only_on_their_evidence(steps):
    node, repaired, condemned = new_node(), set(), set()
    for pause, step in steps:
        before = by_key(node.verdict)
        take(node, pause, step)
        after, seen = by_key(node.verdict), step[2] if step[0] == "sees" else None
        arrived = seen and seen.device and seen.device.uuid in condemned and seen.device.uuid
        condemned.update(fault.uuid for fault in after.values() if fault.clears_on in ("replacement", "operator"))
        condemned.update(fault.uuid for fault in after.values() if fault.check == "diag")
        for key in (key for key in after.keys() - before.keys() if after[key].uuid != arrived):
            if key[2] == "part-replaced":
                assert seen.device.uuid == after[key].uuid and after[key].clears_on == "verification"
                continue
            assert key == (step[1], seen.subject, seen.code)
            assert seen.outcome in ("fail", "warn") and seen.remedy != "restart_job"
        for key, fault in before.items():
            if step[0] == "reboots" and fault.remedy != "replace":
                repaired.add(key)
            if seen and seen.device and seen.subject == fault.subject and fault.uuid not in ("", seen.device.uuid):
                repaired.add(key)
            if key not in after and fault.uuid != arrived:  # a condemned device takes its fault with it
                if fault.clears_on == "passes":
                    assert step[:2] == ("sees", fault.check) and seen.outcome not in ("unknown", "skip")
                else:
                    assert key in repaired or fault.code == "part-replaced"
                repaired.discard(key)


@seeded
@given(steps)
def test_the_state_follows_from_the_faults(steps):
    node = new_node()
    for step in steps:
        state = take(node, *step)
        critical = any(fault.severity == "critical" and not fault.silenced for fault in node.verdict.faults)
        assert (state == "unhealthy") == critical
        assert node.may_start() == (state in ("healthy", "degraded"))
        assert not (state == "healthy" and node.verdict.faults)


@seeded
@given(steps)
def test_observe_mode_lets_everything_start_and_predicts_enforcement(steps):
    enforcing, observing = new_node(), new_node(mode="observe")
    for step in steps:
        state = take(enforcing, *step)
        take(observing, *step)
        assert observing.may_start()
        assert (observing.verdict.would_be or observing.verdict.state) == state
