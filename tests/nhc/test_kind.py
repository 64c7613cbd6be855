"""The kind `nhc`, in a real agent."""

import pytest
from agents import nodevet


@pytest.fixture
def file(agent):
    (agent.folder / "scripts").mkdir()
    (agent.folder / "scripts/site.nhc").write_text('check_flag() { [[ ! -e $FLAG ]] || die 1 "$FUNCNAME:  $1 is up"; }')
    agent.check("nhc", "nhc", path=agent.folder / "site.conf")
    return agent.folder / "site.conf"


def outcomes(agent):
    return {check.name: check.outcome for check in agent.client.run().checks}


def test_each_line_has_its_own_fault_and_keeps_it_through_an_edit(agent, file):
    flag, needed = agent.folder / "flag", agent.folder / "needed"
    lines = (
        f"* || D={agent.folder}\ngpu* || FLAG=$D/flag\n* || check_flag red\nlogin* || false\n* || test -e $D/needed\n"
    )
    file.write_text(lines)
    flag.touch()
    faults = agent.start().verdict().faults
    assert {(fault.check, fault.message) for fault in faults} == {
        ("nhc.flag-red", "check_flag: red is up"),
        ("nhc.test-D-needed", "Check test -e $D/needed returned 1"),
    }
    needed.touch()
    file.write_text(f"* || check_file_test -d /\n{lines}")
    agent.reload()
    assert outcomes(agent)["nhc.file_test"] == "pass"
    assert [(f.check, f.since) for f in agent.verdict().faults] == [
        (f.check, f.since) for f in faults if "flag" in f.check
    ]
    flag.unlink()
    assert agent.client.run(groups="nhc").state == "healthy"


def test_a_hung_line_delays_no_other_and_a_broken_one_drains_nothing(agent, file):
    file.write_text("* || sleep 600\n* || check_flag red\n* || check_nosuch\n* || if true\nTIMEOUT=300\n")
    agent.checks["nhc"]["timeout"] = "1s"
    assert outcomes(agent.start()) == {
        "nhc.sleep-600": "fail",
        "nhc.flag-red": "pass",
        "nhc.nosuch": "unknown",
        "nhc.if-true": "unknown",
        "nhc.unused-lines": "warn",
    }


@pytest.mark.parametrize("actions", [False, True])
def test_actions_need_opting_in(agent, file, actions):
    file.write_text(f"* || check_fs_mount -f {agent.folder}/made\n")
    agent.checks["nhc"]["actions"] = actions
    assert agent.start().verdict().state == "unhealthy"
    assert (agent.folder / "made").exists() is actions


def test_a_missing_file_is_a_mistake_in_the_configuration(agent, file):
    done = nodevet("check", "--config", agent.write())
    assert (done.returncode, f"cannot read {file}" in done.stderr) == (2, True)
