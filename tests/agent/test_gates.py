"""A gate passes only on a real answer, and a stalled agent blames no check."""

import signal

import pytest
from agents import nodevet, patched, until
from guards import own_process_table

ASKS = {"fast": ("gate",), "full": ("gate", "--json"), "alone": ("check",)}
ALWAYS_STALLED = patched("import nodevet.checks.attempt as attempt; attempt.LATE = attempt.STALLED = 0")


@pytest.mark.parametrize("way", ASKS)
@pytest.mark.parametrize(
    ("body", "status"),
    [(None, 2), ("no-such-program", 3), ("""echo '{"outcome": "skip"}'""", 3), ("exit 1", 1), ("exit 0", 0)],
)
def test_the_deep_group_passes_only_if_it_tested_the_node(agent, way, body, status):
    own_process_table(agent)
    agent.switch("quick")
    if body:
        agent.switch("diag", groups=["deep"]).does(body)
    if way == "alone":
        done = nodevet("check", "--config", agent.write(), "--group", "deep")
    else:
        done = agent.start().cli(*ASKS[way], "--group", "deep")
    assert done.returncode == status
    assert status < 2 or "deep" in done.stderr or "was not tested" in done.stderr


def test_a_timeout_under_a_stalled_agent_is_no_failure(agent):
    switch, late = agent.switch(timeout="1s"), agent.folder / "late"
    agent.start()
    # The script stops the agent, and lets it go on when the deadline has passed.
    pid = agent.process.pid
    switch.does(f"[ -e {late} ] && exit 0; kill -STOP {pid}; sleep 1.5; touch {late}; kill -CONT {pid}; sleep 9")
    agent.client.run()
    until(lambda: agent.client.run().state == "healthy", "the next run")
    assert not agent.events("opened")


def test_a_timeout_under_an_agent_that_was_not_stalled_is_a_failure(agent):
    agent.switch(timeout="1s").does("exec sleep 600")
    agent.start()
    faults = until(lambda: agent.client.run().faults, "a run without a stall")
    assert [fault.code for fault in faults] == ["script-timeout"]


def test_a_script_that_fails_on_a_new_subject_each_run_takes_the_node_out(agent):
    switch = agent.switch(fail_after=2)
    agent.start()
    switch.does("""echo '{"outcome": "fail", "subject": "pid:'$$'"}'""")
    assert agent.client.run().state == "unhealthy"
    switch.mend()
    agent.stop(signal.SIGKILL)
    agent.start().becomes("healthy")


def test_a_script_that_failed_while_the_agent_was_stalled_counts(agent):
    own_process_table(agent)
    agent.switch(groups=["deep"]).fail()
    agent.start(prefix=ALWAYS_STALLED)
    assert agent.client.run(groups=["deep"]).state == "unhealthy"
