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
        ("nhc.test-e-D-needed", "Check test -e $D/needed returned 1"),
    }
    needed.touch()
    file.write_text(f"* || check_file_test -d /\n{lines}")
    agent.reload()
    assert outcomes(agent)["nhc.file_test-d"] == "pass"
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


def test_what_passes_under_nhc_drains_nothing(agent, file):
    (agent.folder / "scripts/lbnl_hw.nhc").write_text("HW_CORES=0\ncheck_hw_eth() { false; }")
    lines = """case x in *) A=1;; esac
        : ${B:=2}
        C=$(echo a b)
        test "$A$B$C" = "12a b" -a -d "$INCDIR" -a $DEBUG -eq 0 -a $HW_CORES -gt 0
        check_hw_eth $(echo lo)
        NHC_CHECK_ALL=1
        false"""
    file.write_text("".join(f"* || {line}\n" for line in lines.splitlines()))
    assert [*outcomes(agent.start()).values()] == ["pass"] * 5 + ["warn"]
