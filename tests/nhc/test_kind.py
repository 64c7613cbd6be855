"""The kind `nhc`, in a real agent."""

import os
import subprocess

import pytest
from agents import NEVER_STALLED, nodevet
from msgspec.structs import replace

from nodevet.agent import settings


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
        ("nhc.flag-c4c660dc", "check_flag: red is up"),
        ("nhc.line-c5f9b23a", "line 5 of site.conf returned 1"),
    }
    needed.touch()
    file.write_text(f"* || check_file_test -d /\n{lines}")
    agent.reload()
    assert [*outcomes(agent).values()] == ["pass", "pass", "fail", "pass"]
    assert [(f.check, f.since) for f in agent.verdict().faults] == [
        (f.check, f.since) for f in faults if "flag" in f.check
    ]
    flag.unlink()
    assert agent.client.run(groups="nhc").state == "healthy"


def test_a_hung_line_delays_no_other_and_a_broken_one_drains_nothing(agent, file):
    file.write_text("* || sleep 600\n* || check_flag red\n* || check_nosuch\n* || if true\nTIMEOUT=300\n")
    agent.checks["nhc"]["timeout"] = "4s"
    assert outcomes(agent.start(prefix=NEVER_STALLED)) == {
        "nhc.line-678aaa47": "fail",
        "nhc.flag-c4c660dc": "pass",
        "nhc.nosuch": "unknown",
        "nhc.line-59679083": "unknown",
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


@pytest.mark.parametrize(
    ("text", "outcome"),
    [
        ("", "unknown"),
        ("# * || check_hw_eth lo\n", "unknown"),
        ("* || export TS=1\n", "unknown"),
        ("gpu017.example.org || true\n", "unknown"),
        ("gpu[001-064] || true\n", "unknown"),
        ("login* || true\n", "skip"),
    ],
)
def test_a_file_with_no_check_for_this_node_never_passes(agent, file, text, outcome):
    file.write_text(text)
    assert outcomes(agent.start()) == {"nhc.no-checks": outcome}
    assert agent.verdict().state == ("healthy" if outcome == "skip" else "degraded")


def test_a_line_that_is_killed_is_unknown_but_one_that_hangs_fails(agent, file):
    (agent.folder / "killed").write_text("kill -9 $$")
    killed = f"sh {agent.folder}/killed"
    (agent.folder / "scripts/own.nhc").write_text(f"inner() {{ {killed}; }}")
    lines = {
        killed: "unknown",
        "kill -9 $$": "unknown",
        f"{killed} || die $? failed": "unknown",
        f"check_cmd_status {killed}": "unknown",
        f"check_cmd_output -m ok {killed}": "unknown",
        "check_cmd_status inner": "unknown",
        "check_cmd_status no-such-program": "unknown",
        f"check_cmd_status -r 137 {killed}": "pass",
        "check_cmd_status -t 1 sleep 600": "fail",
        "nhc_cmd_with_timeout 1 sleep 600": "fail",
        "check_cmd_status false": "fail",
    }
    file.write_text("".join(f"* || {line}\n" for line in lines))
    assert dict(zip(lines, outcomes(agent.start()).values(), strict=True)) == lines


def test_a_line_that_cannot_fork_is_unknown(agent, file):
    """Root has no limit on processes, so the limited shell is another user's."""
    user = "setpriv --reuid 54321 " if os.geteuid() == 0 else ""
    limited = f"{user}prlimit --nproc=1 %s -c '/bin/true; /bin/true'"
    lines = limited % "dash", f"{limited % 'dash'} || die 1 failed", f"check_cmd_status {limited % 'dash'}"
    file.write_text("".join(f"* || {line}\n" for line in (*lines, limited % "bash")))
    agent.checks["nhc"]["timeout"] = "2s"
    checks = agent.start().verdict().checks
    assert [(check.outcome, "could not start a process" in check.message) for check in checks] == [
        ("unknown", True)
    ] * 4


def test_only_the_evidence_has_arguments_and_command_lines(agent, file):
    (agent.folder / "scripts/own.nhc").write_text(
        "check_procs() { nhc_ps_gather_data; die 1 $(grep -o 'hunter2[^ ]*' <<< ${PS_ARGS[*]}); }"
    )
    lines = [
        "check_ps_mem -A -f -m '*hunter2-job*' 1k",
        "check_ps_mem -0 -A -f -m '*hunter2-job*' 1k",
        "check_ps_blacklist hunter2-job",
        "check_ps_daemon hunter2-daemon",
        "check_ps_service -m hunter2-daemon -u hunter2 sshd",
        "check_procs",
        "check_cmd_status false hunter2",
        "check_cmd_status false $TOKEN",
        "check_cmd_status inner hunter2; :",
        "check_cmd_output -m '!*hunter2*' -M %L echo hunter2",
        "check_cmd_output -m hunter2 true",
        "check_cmd_output -t 1 sh -c 'sleep 600' hunter2",
        "check_cmd_output --hunter2",
        "check_file_contents /etc/passwd hunter2",
        "check_fs_mount -t hunter2 -f /",
        "check_net_socket -l hunter2",
        "false hunter2",
        "hunter2 --password",
        "sh -c 'sleep 600' hunter2",
        "(check_cmd_status false hunter2); true",
        'die() { _nv_ask die 0 1 "site: $2"; }; check_cmd_status false hunter2',
    ]
    file.write_text("".join(f"* || {line}\n" for line in ("TOKEN=hunter2", "inner() { false; }", *lines)))
    agent.checks["nhc"]["timeout"] = "5s"
    with subprocess.Popen(["sh", "-c", "read line", "hunter2-job"], stdin=subprocess.PIPE):
        verdict = agent.start().verdict()
    public = replace(verdict, faults=[replace(fault, evidence="") for fault in verdict.faults])
    assert [check.outcome for check in verdict.checks].count("pass") == 1  # the definition of `inner`
    assert "hunter2" not in repr((public, agent.events()))
    assert any('Process "sh -c read line hunter2-job"' in fault.evidence for fault in verdict.faults)
    assert any(b"hunter2: command not found" in text for text in agent.client.evidence().values())


def test_names_and_sources_hold_when_lines_move(agent, file):
    def parts(*lines):
        file.write_text("".join(f"* || {line}\n" for line in lines))
        checks = settings.load(agent.write()).checks
        assert len({check.source for check in checks.values()}) == len(lines)
        return {(name, check.source) for name, check in checks.items()}

    lines = ["check_hw_eth a-b", "check_hw_eth a_b", "check_hw_eth a.b", "check_hw_mcelog", "true", "true"]
    assert parts(*lines) < parts("check_hw_eth a", *reversed(lines))


def test_a_file_that_was_cut_after_its_header_is_no_pass(agent, file):
    file.write_text('* || export PATH="$PATH:/opt/bin"\n* || unset X\n')
    assert outcomes(agent.start())["nhc.no-checks"] == "unknown"


@pytest.mark.parametrize(("timeout", "warns"), [({}, False), ({"timeout": "31s"}, True)])
def test_doctor_warns_of_a_long_timeout_unless_it_is_nhcs_own(agent, file, timeout, warns):
    file.write_text("* || true\n")
    agent.checks["nhc"] |= {"fail_after": 2, **timeout}
    assert ("NVRx is answered after" in nodevet("doctor", "--config", agent.write()).stdout) is warns
