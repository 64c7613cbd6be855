import shutil
from datetime import UTC, datetime, timedelta
from itertools import pairwise

from agents import nodevet, until

BROKEN = "nodevet: probe: it is broken"
MARKED = "nodevet: kernel: GPU 3 fell off the bus [needs repair]"
LOST = {"outcome": "fail", "code": "lost", "message": "it is lost", "remedy": "reboot"}


def codes(agent):
    return [fault.code for fault in agent.verdict().faults]


def test_a_fault_needs_no_timer_and_neither_figures_nor_jobs_cost_a_call(agent, slurm, probe):
    agent.tables["slurm"]["every"] = "1h"
    agent.start()
    probe.does('echo "at $$ degrees"; exit 1')
    until(lambda: slurm.reason.startswith("nodevet: probe: at"))
    reason, calls, runs = slurm.reason, len(slurm.calls()), probe.runs
    for _ in range(5):
        agent.cli("run", "--gpus=", "--", "true")
        agent.client.silence("probe", None)
        agent.client.report("dusty", severity="warning")
    until(lambda: probe.runs > runs + 35)
    assert slurm.reason == reason
    assert len(slurm.calls()) <= calls + 2  # the second look after a change, and the first at the comment
    probe.mend()
    slurm.shows("none")


def test_a_restarted_agent_lifts_no_drain_until_it_has_checked_for_itself(agent, slurm, probe):
    agent.checks["probe"]["timeout"] = "5m"
    agent.start().stop()
    slurm.set(state="idle+drain", reason=BROKEN)  # by a hook
    probe.does(f"until [ -e {agent.folder}/go ]; do sleep 0.05; done")
    assert agent.start().verdict().state == "healthy"
    slurm.is_looked_at()
    assert (slurm.reason, agent.events("slurm-resumed")) == (BROKEN, [])
    (agent.folder / "go").touch()
    slurm.shows("none")


def gaps(agent, slurm, count, then=""):
    """The seconds between the agent's first looks."""
    slurm.set(before=f'case "$*" in *Comment:) ;; *) date +at%s.%N >>calls ;; esac; {then}')
    agent.start()
    until(lambda: len(slurm.calls("at")) > count)
    return [later - earlier for earlier, later in pairwise(float(line[2:]) for line in slurm.calls("at"))]


def test_looks_keep_no_beat(agent, slurm):
    agent.tables["slurm"]["every"] = "0.3s"
    seconds = gaps(agent, slurm, 14)
    assert max(seconds) - min(seconds) > 0.1
    assert slurm.calls("scontrol") == []


def test_an_absent_controller_is_asked_less_and_less(agent, slurm, probe):
    agent.tables["slurm"]["every"] = "1h"
    probe.fail()
    assert max(gaps(agent, slurm, 4, then="exit 1")) > 1.5  # the most for a first wait


def test_a_boot_is_drained_as_starting(agent, slurm, probe, machine):
    machine.reboot()
    agent.options |= {"root": machine.root, "boot_grace": "5m"}
    probe.fail()
    agent.start(settled=False)
    slurm.shows("nodevet: starting")
    probe.mend()
    slurm.shows("none")


def test_an_empty_answer_changes_nothing(agent, slurm, probe):
    """github.com/mej/nhc/issues/134: an administrator's reason was overwritten, and then lifted."""
    slurm.set(state="idle+drain", reason="ADMIN SHUTDOWN", before="exit 0")
    probe.fail()
    agent.start().becomes("unhealthy")
    slurm.is_looked_at()
    slurm.set(before="")
    probe.mend()
    agent.becomes("healthy")
    slurm.is_looked_at()
    assert slurm.calls("scontrol") == []


def test_a_slow_controller_is_no_fault(agent, slurm, probe):
    """github.com/mej/nhc/issues/161: healthy nodes were drained in batches."""
    agent.tables["slurm"]["timeout"] = "0.5s"
    slurm.set(before="sleep 60")
    agent.start()
    slurm.is_looked_at()
    assert [event.message for event in agent.events("slurm-trouble")] == [
        "sinfo gave no answer within 0.5s; trying again"
    ]
    assert agent.verdict().state == "healthy"
    probe.fail()
    slurm.set(before="")
    slurm.shows(BROKEN)


def test_no_client_runs_without_a_configuration(agent, slurm, probe):
    (slurm.folder / "slurm.conf").unlink()
    agent.start()
    assert "set slurm.conf" in until(lambda: agent.events("slurm-trouble"))[0].message
    done = nodevet("doctor", "--config", agent.config)
    assert (done.returncode, "set slurm.conf" in done.stdout, slurm.calls()) == (2, True, [])


def test_an_empty_table_finds_slurm_by_the_environment(agent, slurm, probe):
    agent.tables["slurm"] = {}
    agent.env = {"PATH": f"{slurm.folder}:/usr/bin:/bin", "SLURM_CONF": str(slurm.folder / "slurm.conf")}
    agent.start()
    probe.fail()
    slurm.shows(BROKEN)


def test_observe_mode_lifts_our_drain_and_says_what_it_would_do(agent, slurm, probe):
    agent.tables["slurm"]["evict"] = True
    agent.start()
    agent.client.report("the fan rattles", remedy="replace")
    slurm.shows(drained := "nodevet: operator: the fan rattles [needs repair]")
    agent.options["mode"] = "observe"
    agent.reload()
    slurm.shows("none")
    until(lambda: slurm.comment == "nodevet would drain: operator: the fan rattles")
    slurm.set(state="mixed", jobs="7|RUNNING|1|1|0\n")
    writes = slurm.calls("scontrol")
    slurm.is_looked_at()
    assert slurm.calls("scontrol") == writes
    agent.options["mode"] = "enforce"
    agent.reload()
    slurm.shows(drained)
    until(lambda: slurm.calls("scontrol requeue 7") and not slurm.comment)


def test_observe_mode_leaves_the_sites_drain_and_comment(agent, slurm, probe):
    agent.options["mode"] = "observe"
    slurm.set(state="idle+drain", reason="fan", comment="rack 7")
    probe.fail()
    agent.start()
    until(lambda: agent.verdict().would_be == "unhealthy")
    slurm.is_looked_at()
    assert slurm.calls("scontrol") == []


def test_an_inherited_fault_outlasts_observe_mode(agent, slurm, probe):
    agent.options["mode"] = "observe"
    slurm.set(state="idle+drain", reason=MARKED)
    agent.start()
    slurm.shows("none")
    slurm.is_looked_at()
    agent.options["mode"] = "enforce"
    agent.reload()
    until(lambda: "GPU 3 fell off the bus" in slurm.reason)
    assert codes(agent) == ["inherited-drain"]


def test_a_drain_stays_ours_through_a_refused_registration_and_a_reboot(agent, slurm, probe):
    probe.fail()
    agent.start()
    slurm.shows(BROKEN)
    slurm.is_looked_at()
    agent.stop()
    (agent.folder / "agent.sock.our-drain").unlink()  # as a boot empties /run
    slurm.set(
        state="idle+drain+invalid_reg", reason=(slurms := "gres/gpu count reported lower than configured (7 < 8)")
    )
    agent.start()
    probe.mend()
    agent.becomes("healthy")
    slurm.is_looked_at()
    assert slurm.reason == slurms
    slurm.set(state="idle+drain")
    slurm.shows("none")


def test_a_script_evicts_only_if_its_check_or_its_remedy_says_so(agent, slurm, probe):
    agent.tables["slurm"]["evict"] = True
    slurm.set(state="mixed", jobs="7|RUNNING|1|1|0\n")
    probe.fail()
    agent.start().client.report("it looks odd")
    until(lambda: "drain" in (slurm.folder / "state").read_text() and len(codes(agent)) == 2)
    slurm.is_looked_at()
    assert slurm.calls("scontrol requeue") == []
    agent.checks["probe"]["evict"] = True
    agent.reload()
    until(lambda: slurm.calls("scontrol requeue 7"))
    agent.checks["probe"]["evict"] = False
    agent.reload()
    slurm.set(jobs="8|RUNNING|1|1|0\n")
    probe.finds(LOST)
    until(lambda: slurm.calls("scontrol requeue 8"))


def test_eviction_spares_what_it_would_lose_or_has_moved_too_often(agent, slurm, probe):
    agent.tables["slurm"]["evict"] = True
    agent.checks["probe"]["evict"] = True
    shared = agent.switch("scratch", every="0.1s", shared=True, evict=True)
    jobs = "1|RUNNING|1|1|2", "2|RUNNING|1|1|3", "3|RUNNING|1|0|0", "4|RUNNING|0|1|0", "5|COMPLETING|1|1|0"
    slurm.set(state="mixed", jobs="\n".join(jobs))
    shared.fail()
    agent.start()
    slurm.shows("nodevet: scratch: it is broken")
    slurm.is_looked_at()
    assert slurm.calls("squeue") == []
    probe.fail()
    agent.client.run()
    slurm.is_looked_at()
    slurm.is_looked_at()
    assert slurm.calls("scontrol requeue") == ["scontrol requeue 1"]
    assert [event.message for event in agent.events("slurm-not-evicted")] == [
        "left job 2 running: it has been requeued 3 times",
        "left job 3 running: it cannot be requeued",
        "left job 4 running: it cannot be requeued",
    ]


def test_only_the_maintenance_that_slurm_began_ends_with_its_flag(agent, slurm, probe):
    slurm.set(state="idle+maintenance")
    agent.start()
    until(lambda: agent.verdict().maintenance)
    slurm.set(state="idle")
    until(lambda: not agent.verdict().maintenance)
    agent.becomes("healthy")
    agent.client.maintenance(datetime.now(UTC) + timedelta(minutes=5), reason="firmware")
    slurm.shows("nodevet: in maintenance")
    for state in ("idle+drain+maintenance", "idle+drain"):
        slurm.set(state=state)
        slurm.is_looked_at()
    assert agent.verdict().maintenance.reason == "firmware"


def test_the_mark_is_for_any_lasting_fault_and_no_message_can_forge_it(agent, slurm, probe):
    probe.fail("it says [needs repair], reboot issued")
    agent.start()
    slurm.shows("nodevet: probe: it says (needs repair), reboot-issued")
    agent.client.report("the fan rattles")
    until(lambda: slurm.reason.endswith(" [needs repair]"))


def test_an_unmarked_drain_is_lifted_by_an_agent_with_no_memory(agent, slurm, probe):
    slurm.set(state="idle+drain", reason=BROKEN)
    agent.start()
    slurm.shows("none")


def test_an_inherited_drain_is_neither_overwritten_nor_repaired(agent, slurm, probe):
    slurm.set(state="idle+drain", reason=MARKED)
    agent.options["volatile_state"] = False
    agent.tables["repair"] = {"every": "0.1s"}
    probe.finds(LOST)
    agent.start()
    until(lambda: "an operator is needed" in agent.verdict().repair)
    slurm.is_looked_at()
    assert slurm.calls("scontrol") == []
    agent.client.clear("inherited-drain")
    until(lambda: slurm.calls("scontrol reboot gpu017"))


def test_a_marked_drain_waits_for_the_mirror(agent, slurm, probe):
    (shared := agent.folder / "shared").mkdir()
    agent.options["mirror"] = shared / "{node}.json"
    agent.start().client.report("the fan rattles")
    slurm.shows(reason := "nodevet: operator: the fan rattles [needs repair]")
    until((copy := shared / "gpu017.json").exists, "the mirror")
    until(lambda: all(word in copy.read_text() for word in ("rattles", '"slurm"')))
    agent.stop()
    shutil.rmtree(agent.state_dir)
    away = shared.rename(agent.folder / "away")
    agent.start()
    slurm.is_looked_at()
    assert (slurm.reason, codes(agent)) == (reason, ["mirror-unread"])
    away.rename(shared)
    until(lambda: codes(agent) == ["reported"])
    agent.client.clear("reported")
    slurm.shows("none")
