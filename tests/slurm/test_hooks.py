import signal
import subprocess
import time

import pytest
from agents import NODEVET, nodevet, patched, until
from guards import own_process_table

BROKEN = "nodevet: probe: it is broken"
MARKED = "nodevet: kernel: GPU 3 fell off the bus [needs repair]"
ENV = {"SLURMD_NODENAME": "gpu017"}


@pytest.fixture
def probe(agent, slurm):
    """With no timers, so that what happens is a hook's doing."""
    agent.tables["slurm"]["every"] = "1h"
    probe = agent.switch(timeout="60s")
    agent.write()
    return probe


def command(agent, name, *options):
    return [*NODEVET, "slurm", name, "--config", agent.config, "--endpoint", agent.socket, *options]


def hook(agent, name, *options, **env):
    return subprocess.run(command(agent, name, *options), env=ENV | env, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize("name", ["prolog", "epilog", "healthcheck"])
def test_the_good_case_checks_afresh_and_loads_next_to_nothing(agent, probe, name):
    agent.start()
    runs = probe.runs
    done = hook(agent, name, PYTHONPROFILEIMPORTTIME="1")
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, probe.runs, "nodevet.api.gate" in loaded) == (0, runs + 1, True)
    assert not loaded & {"click", "asyncio", "msgspec", "subprocess", "tomllib", "nodevet.model"}


@pytest.mark.parametrize("up", [True, False], ids=["agent", "no agent"])
@pytest.mark.parametrize(("name", "status"), [("prolog", 1), ("epilog", 0), ("healthcheck", 0)])
def test_a_bad_node_is_drained_before_the_hook_ends(agent, slurm, probe, name, status, up):
    if up:
        agent.env = {"ONLY_THE_HOOK_CAN": "exit 1"}
        slurm.set(before="$ONLY_THE_HOOK_CAN")
        agent.start()
    probe.fail()
    done = hook(agent, name)
    assert (done.returncode, done.stderr, slurm.reason) == (status, f"{BROKEN}\n", BROKEN)


def test_a_foreign_drain_stands_and_the_job_is_still_refused(agent, slurm, probe):
    slurm.set(state="mixed+drain", reason="fan")
    assert [hook(agent, name).returncode for name in ("prolog", "healthcheck")] == [0, 0]
    probe.fail()
    assert (hook(agent, "prolog").returncode, slurm.calls("scontrol")) == (1, [])


def test_with_no_agent_stored_faults_count_and_a_marked_drain_stands(agent, slurm, probe):
    slurm.set(state="idle+drain", reason=MARKED)
    hook(agent, "healthcheck")
    probe.fail()
    assert (hook(agent, "prolog").returncode, slurm.reason) == (1, MARKED)
    probe.mend()
    slurm.set(state="idle", reason="none")
    agent.start().client.report("the fan rattles")
    agent.stop()
    slurm.set(state="idle", reason="none")
    assert (hook(agent, "prolog").returncode, slurm.reason) == (1, "nodevet: operator: the fan rattles [needs repair]")


def test_an_unreadable_store_still_drains_but_never_resumes(agent, slurm, probe):
    agent.options["mirror"] = agent.folder / "unmounted/{node}.json"
    agent.write()
    probe.fail()
    assert hook(agent, "prolog").returncode == 1
    probe.mend()
    assert (hook(agent, "healthcheck").returncode, slurm.reason) == (0, BROKEN)


def test_the_health_check_resumes_for_an_agent_that_knows_no_slurm(agent, slurm, probe):
    del agent.tables["slurm"]
    agent.start()
    env = {"PATH": str(slurm.folder), "SLURM_CONF": str(slurm.folder / "slurm.conf")}
    for change, reason in ((probe.fail, BROKEN), (probe.mend, "none")):
        change()
        hook(agent, "healthcheck", **env)
        assert slurm.reason == reason
    calls = slurm.calls()
    hook(agent, "healthcheck", **env)
    assert slurm.calls() == calls


def test_the_health_check_makes_up_for_a_missed_epilog(agent, slurm, probe):
    del agent.tables["slurm"]
    own_process_table(agent)
    assert hook(agent.start(), "prolog", SLURM_JOB_ID="7").returncode == 0
    agent.cli("maintenance", "--for", "1h")
    until(lambda: agent.verdict().jobs.count == 1, "the job to be counted")
    hook(agent, "healthcheck", PATH=str(slurm.folder), SLURM_CONF=str(slurm.folder / "slurm.conf"))
    until(lambda: agent.verdict().jobs.state == "idle", "the job to be forgotten")


def test_slurms_prolog_error_is_lifted_if_our_prolog_caused_it(agent, slurm, probe):
    slurm.set(before="exit 1")
    probe.fail()
    assert hook(agent, "prolog").returncode == 1
    slurm.set(before="", state="idle+drain", reason="Prolog error", since=int(time.time()))
    probe.mend()
    agent.start()
    slurm.shows("none")


def test_an_operators_resume_ends_an_inherited_drain_before_the_agent_looks(agent, slurm, probe):
    slurm.set(state="idle+drain", reason=MARKED)
    agent.env = {"AGENT": "yes"}
    agent.start().becomes("unhealthy")
    slurm.set(before='[ -z "$AGENT" ] || exit 1', state="idle", reason="none")
    assert (hook(agent, "prolog").returncode, agent.verdict().state, slurm.reason) == (0, "healthy", "none")


def test_one_deadline_covers_a_frozen_agent_and_a_hung_controller(agent, slurm, probe):
    agent.start().process.send_signal(signal.SIGSTOP)
    slurm.set(before="sleep 60")
    probe.fail()
    began = time.monotonic()
    done = hook(agent, "prolog", "--timeout", "8")
    assert (done.returncode, "ran out of time" in done.stderr) == (1, True)
    assert time.monotonic() - began < 14  # a command alone may take 15


@pytest.mark.parametrize("stuck", ["cli.slurm._load", "schedulers.slurm.hooks.judge"])
@pytest.mark.parametrize("broken", [True, False])
def test_a_prolog_that_runs_out_of_time_goes_by_the_last_verdict(agent, slurm, probe, stuck, broken):
    agent.start()
    if broken:
        agent.client.report("the fan rattles")
    agent.stop()
    hang = patched(f"import time, nodevet.cli.slurm; nodevet.{stuck} = lambda *_: time.sleep(60)")
    done = subprocess.run([*hang, *command(agent, "prolog", "--timeout=1")], env=ENV, capture_output=True, text=True)
    assert (done.returncode, "ran out of time" in done.stderr) == (broken, True)


def test_a_bug_in_reading_the_last_verdict_refuses_no_job(agent, slurm, probe):
    agent.start().stop()
    bug = patched("from nodevet.api import last_verdict; last_verdict.read_all = lambda _: 1 / 0")
    done = subprocess.run([*bug, *command(agent, "prolog")], env=ENV, capture_output=True, text=True)
    assert (done.returncode, "the hook failed" in done.stderr) == (0, True)


@pytest.mark.parametrize("up", [True, False], ids=["agent", "no agent"])
def test_a_check_that_has_not_answered_is_no_pass(agent, slurm, probe, up):
    if up:
        agent.start()
    probe.does("sleep 50")
    assert (hook(agent, "epilog", "--timeout=6").returncode, "no result" in slurm.reason) == (0, False)
    done = hook(agent, "prolog", "--timeout=15")  # what the checks leave of it must do for the drain
    assert (done.returncode, "probe: no result within" in done.stderr) == (1, True), done.stderr
    assert any("no result" in str(call) for call in slurm.calls("scontrol"))


def test_nor_is_one_that_hangs_behind_its_own_earlier_run(agent, slurm, probe):
    agent.start()
    runs = probe.runs
    probe.does("sleep 2")
    with subprocess.Popen([*NODEVET, "gate", "--fresh", "--endpoint", agent.socket]):
        until(lambda: probe.runs > runs)
        probe.does("sleep 50")
        assert hook(agent, "prolog", "--timeout=15").returncode == 1


@pytest.mark.parametrize("options", [{"severity": "warning"}, {"mode": "observe"}])
def test_unless_it_could_not_stop_work_anyway(agent, slurm, options):
    probe = agent.switch(timeout="60s", **options)
    agent.start()
    probe.does("sleep 50")
    assert hook(agent, "prolog", "--timeout=6").returncode == 0


def test_health_checks_do_not_pile_up(agent, slurm, probe):
    probe.does(f"until [ -e {agent.folder}/go ]; do sleep 0.05; done")
    with subprocess.Popen(command(agent, "healthcheck"), env=ENV):
        until(lambda: probe.runs)
        second = hook(agent, "healthcheck")
        (agent.folder / "go").touch()
    assert (second.returncode, "still at work" in second.stderr, probe.runs) == (0, True, 1)


def test_a_mistake_in_the_configuration_costs_no_job(agent, slurm, probe):
    agent.config.write_text("[agent\n")
    done = hook(agent, "prolog")
    assert (done.returncode, "nodevet.toml" in done.stderr) == (0, True)


def test_nor_does_it_hide_a_stored_fault(agent, slurm, probe):
    agent.start().client.report("the fan rattles")
    agent.stop()
    agent.config.write_text("[agent\n")
    for copy in agent.state_dir.glob("last-good-*"):
        copy.unlink()
    assert hook(agent, "prolog").returncode == 1


def test_in_observe_mode_the_prolog_passes_and_the_health_check_lifts_our_drain(agent, slurm, probe):
    agent.options["mode"] = "observe"
    agent.write()
    slurm.set(state="idle+drain", reason=MARKED)
    probe.fail()
    assert (hook(agent, "prolog").returncode, slurm.calls()) == (0, [])
    assert (hook(agent, "healthcheck").returncode, slurm.reason) == (0, "none")


@pytest.mark.parametrize("up", [True, False], ids=["agent", "no agent"])
def test_the_first_job_after_a_reservation_gets_real_checks(agent, slurm, probe, up):
    slurm.set(state="idle+maintenance")
    agent.start()
    until(lambda: agent.verdict().maintenance)
    probe.fail()
    assert hook(agent, "prolog").returncode == 0  # a job of the reservation's own
    if not up:
        agent.stop()
    slurm.set(state="mixed")
    assert hook(agent, "prolog").returncode == 1


def test_after_withdraw_neither_the_agent_nor_a_hook_drains_until_a_restart(agent, slurm, probe):
    agent.start().client.report("the fan rattles")
    slurm.shows(drained := "nodevet: operator: the fan rattles [needs repair]")
    done = nodevet("withdraw", "--config", agent.config)
    assert (done.returncode, done.stdout, slurm.reason) == (0, "gpu017: removed the drain\n", "none")
    agent.client.report("and it smokes")
    assert [hook(agent, name).returncode for name in ("prolog", "healthcheck")] == [0, 0]
    agent.stop()
    assert (hook(agent, "prolog").returncode, slurm.reason) == (0, "none")
    assert nodevet("withdraw", "--config", agent.config).stdout == "gpu017 has nothing of ours\n"
    agent.start()
    slurm.shows(drained)
    assert hook(agent, "prolog").returncode == 1


def test_withdrawing_another_node_leaves_this_ones_hooks_at_work(agent, slurm, probe):
    probe.fail()
    nodevet("withdraw", "--node", "gpu018", "--config", agent.config)
    assert (hook(agent, "prolog").returncode, slurm.reason) == (1, BROKEN)


def test_withdraw_leaves_a_down_that_slurm_has_set(agent, slurm, probe):
    slurm.set(state="down+drain", reason=BROKEN)
    assert nodevet("withdraw", "--config", agent.config).returncode == 0
    assert slurm.reason == "Not responding"
    assert [call.split()[3] for call in slurm.calls("scontrol update")] == ["state=undrain"]


def test_withdraw_knows_this_node_by_the_name_that_its_agent_runs_under(agent, slurm, probe):
    agent.start()
    other = agent.folder / "other.toml"  # as if `serve --node` had named the agent
    other.write_text(agent.config.read_text().replace("gpu017", "short-name"))
    assert nodevet("withdraw", "--node", "gpu017", "--config", other).returncode == 0
    assert [fault.code for fault in agent.verdict().faults] == ["withdrawn"]


def test_withdraw_says_so_if_slurm_cannot_be_read(agent, slurm, probe):
    slurm.set(state="idle+drain", reason=BROKEN, before="echo no controller >&2; exit 1")
    done = nodevet("withdraw", "--config", agent.config)
    assert (done.returncode, done.stdout, "no controller" in done.stderr) == (3, "", True)


@pytest.mark.parametrize(
    ("run", "config", "bad", "call"),
    [
        ("1|1|2|5|gpu017", "", False, "requeue"),
        ("1|1|3|5|gpu017", "", False, None),
        ("1|1|3|5|gpu017", "", True, "requeue"),
        ("1|1|3|5|gpu017", "RequeueExit = 75", False, "requeuehold"),
        ("1|1|0|5|gpu018", "", False, None),
        ("1|0|0|5|gpu017", "", False, None),
        ("0|1|0|5|gpu017", "", False, None),
    ],
)
def test_the_epilog_requeues_for_75_with_a_cap(agent, slurm, probe, run, config, bad, call):
    slurm.set(runs=f"7|COMPLETING|{run}|7\n", config=config)
    if bad:
        probe.fail()
    hook(agent, "epilog", SLURM_JOB_ID="7", SLURM_JOB_EXIT_CODE2="75:0")
    assert slurm.calls("scontrol requeue") == ([f"scontrol {call} 7"] if call else [])


def test_status_0_is_a_success_only_if_slurm_says_so(agent, slurm, probe):
    later = int(time.time()) + 3600
    states = {
        "COMPLETED|1|1|1|5": (0, "succeeded"),
        "TIMEOUT|1|1|0|5": (None, "timed out"),
        "CANCELLED|1|1|0|5": (None, "was cancelled"),
        "PENDING|1|1|1|N/A": (None, "was requeued"),
        f"COMPLETED|1|1|1|{later}": (None, "was requeued"),
        "OF_A_LATER_RELEASE|1|1|0|5": (None, "ended; the scheduler did not say how"),
    }
    slurm.set(runs="".join(f"{job}|{state}|gpu017|{job}\n" for job, state in enumerate(states, 1)))
    agent.start()
    for job in range(1, len(states) + 1):
        hook(agent, "epilog", SLURM_JOB_ID=str(job), SLURM_JOB_EXIT_CODE2="0:0")
    until(lambda: len(agent.events("job")) == len(states))
    events = sorted(agent.events("job"), key=lambda event: event.job)
    assert [(event.status, event.message.split(" ", 2)[2]) for event in events] == [*states.values()]


def test_the_epilog_records_how_the_job_ended(agent, probe):
    agent.start()
    for job, code in (("7", "3:0"), ("8", "0:9")):
        hook(agent, "epilog", SLURM_JOB_ID=job, SLURM_JOB_EXIT_CODE2=code)
    assert [(event.job, event.status) for event in agent.events("job")] == [("7", 3), ("8", 137)]
