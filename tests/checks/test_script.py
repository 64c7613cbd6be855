import asyncio
import json
import os
import signal
import sys
from pathlib import Path

import pytest
from agents import until
from checks.parts import as_root, eventually, script, state_of
from machine import brief, make, run

from nodevet.errors import BadInput
from nodevet.host import Host
from nodevet.jobs.health_check import health_checks
from nodevet.model import MAX_EVIDENCE, MAX_MESSAGE, Better, Measurement
from nodevet.runtime.proc_stat import ProcStat


@pytest.fixture
def says(tmp_path):
    return lambda body, **options: run(make("script", command=[script(tmp_path / "check.sh", body)], **options))


@pytest.mark.parametrize(
    ("convention", "outcomes"),
    [
        ("plain", "pass fail fail fail fail"),
        ("nagios", "pass warn fail unknown unknown"),
        ("npd", "pass fail unknown unknown unknown"),
    ],
)
def test_conventions(says, convention, outcomes):
    assert [
        says(f"exit {status}", convention=convention)[0].outcome for status in (0, 1, 2, 3, 127)
    ] == outcomes.split()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (r"printf '\n=====\n\033[31mno licence\033[0m\nmore\n'", "no licence"),
        ("set -x; echo 'on stderr' >&2", "on stderr"),
        ("echo 'DISK CRITICAL | free=1%'", "DISK CRITICAL"),
        (r"printf 'caf\351'", "caf\ufffd"),
        ("", "check.sh exited with status 2"),
    ],
)
def test_the_first_useful_line_is_the_message(says, body, message):
    assert says(f"{body}\nexit 2", convention="nagios")[0].message == message


def test_arguments_and_environment_reach_it_untouched(tmp_path):
    command = [script(tmp_path / "check.sh", 'echo "$1 $SITE"'), "$HOME; *"]
    assert run(make("script", command=command, env={"SITE": "west"}))[0].message == "$HOME; * west"


def test_a_timeout_ends_the_whole_group(says, tmp_path):
    findings = says(f"trap '' TERM; sleep 60 & echo $$ $! >{tmp_path}/pids; wait", timeout="2s")
    assert brief(findings) == ["fail node script-timeout"]
    eventually(lambda: all(state_of(pid) in ("", "Z") for pid in (tmp_path / "pids").read_text().split()))


def test_nothing_outlives_a_check_that_passes(says):
    [finding] = says("sleep 60 & echo $!")
    assert finding.outcome == "pass"
    eventually(lambda: state_of(int(finding.message)) in ("", "Z"))


def test_a_detached_child_that_holds_stdout_is_not_waited_for(says, tmp_path):
    os.mkfifo(ready := tmp_path / "ready")
    [finding] = says(f"setsid sh -c 'echo $$ >{ready}; exec sleep 60' & cat {ready}")
    assert finding.outcome == "pass"
    assert state_of(int(finding.message)) not in ("", "Z")
    os.kill(int(finding.message), signal.SIGKILL)


def test_a_flood_of_output_is_bounded(says):
    [finding] = says("head -c 30000000 /dev/zero | tr '\\0' x; exit 1")
    assert (finding.code, len(finding.message)) == ("script-failed", MAX_MESSAGE)
    assert len(finding.evidence) <= MAX_EVIDENCE
    assert brief(says("yes", timeout="2s")) == ["fail node script-timeout"]


BAD = {"outcome": "FAIL", "subject": "GPU:00000000:3B:00.0", "code": "Too Hot", "remedy": "reset_gpu"}
GOOD = {"outcome": "pass", "subject": "fan:1"}


@pytest.mark.parametrize(
    "text",
    [
        json.dumps([BAD, GOOD], indent=2),
        json.dumps({"findings": [BAD, GOOD]}),
        f"starting\n{json.dumps(BAD)}\n{json.dumps(GOOD)}",
    ],
    ids=["array", "object", "lines"],
)
def test_json_findings(says, text):
    findings = says(f"echo '{text}'")
    assert brief(findings) == ["fail gpu:0000:3b:00 too-hot", "pass fan:1"]
    assert findings[0].remedy == "reset_gpu"


@pytest.mark.parametrize(
    ("text", "status", "expected"),
    [
        (json.dumps(GOOD), 1, ["pass fan:1", "fail node script-failed"]),
        ('{"outcome": "fine"}', 0, ["unknown node"]),
        ('{"outcome": "pass"', 1, ["fail node script-failed"]),
        ('{"temperature": 40}', 0, ["pass node"]),
    ],
)
def test_json_never_hides_the_exit_status(says, text, status, expected):
    assert brief(says(f"echo '{text}'; exit {status}")) == expected


def test_a_script_that_cannot_run_is_unknown(tmp_path, says):
    crlf, plain = Path(script(tmp_path / "crlf.sh", "")), Path(script(tmp_path / "plain.sh", ""))
    crlf.write_bytes(b"#!/bin/sh\r\nexit 1\r\n")
    plain.chmod(0o644)
    hints = {
        crlf: "Unix line endings",
        plain: "executable",
        tmp_path / "absent": "no such",
        "no-such-program": "no such",
    }
    for program, hint in hints.items():
        [finding] = run(make("script", command=[str(program)]))
        assert finding.outcome == "unknown"
        assert hint in finding.message
    assert brief(says("kill -9 $$")) == ["unknown node"]


@pytest.mark.parametrize("command", [[], "./check.sh", "'unclosed", [1]])
def test_bad_commands(command):
    with pytest.raises(BadInput, match=r"checks\.test\.command: "):
        make("script", command=command)


@as_root
@pytest.mark.parametrize("flaw", ["mode", "owner", "folder"])
@pytest.mark.parametrize(
    "command", ["{script}", "{link}", "sh {script}", "env A=1 sh -e {link}", "sh -c '{script} now'"]
)
def test_root_refuses_what_another_user_can_write(tmp_path, flaw, command):
    path = Path(script(tmp_path / "site" / "check.sh", f"touch {tmp_path}/ran"))
    (tmp_path / "link").symlink_to(path)
    check = make("script", command=command.format(script=path, link=tmp_path / "link"))
    assert brief(run(check)) == ["pass node"]
    (tmp_path / "ran").unlink()
    if flaw == "owner":
        os.chown(path, 1000, 1000)
    else:
        (path if flaw == "mode" else path.parent).chmod(0o775)
    [finding] = run(check)
    assert finding.outcome == "unknown"
    assert finding.message.startswith("root refuses to run")
    assert not (tmp_path / "ran").exists()


@as_root
def test_root_does_not_mind_writable_data(tmp_path):
    (data := tmp_path / "data").touch()
    data.chmod(0o666)
    command = ["sh", script(tmp_path / "check.sh", 'test -f "$1"'), str(data)]
    assert brief(run(make("script", command=command))) == ["pass node"]


CONVENTIONS = "plain", "nagios", "npd"
# Root may always fork, so it first becomes a user who owns no other process.
CANNOT_FORK = [
    *(["setpriv", "--reuid=54329", "--regid=54329", "--clear-groups"] if os.geteuid() == 0 else []),
    *("prlimit", "--nproc=1"),
]


@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize(
    "body",
    [
        "sh -c 'kill -KILL $$'; exit $?",
        "set -e; echo checking; sh -c 'kill -TERM $$'; echo done",
        "ulimit -c 0; sh -c 'kill -SEGV $$'; exit $?",
        f"""exec {sys.executable} -c 'import subprocess as s; s.run("kill -9 $$", shell=True, check=True)'""",
        f"""exec {sys.executable} -c 'import subprocess as s; exit(s.call("kill -9 $$", shell=True))'""",
    ],
)
def test_a_script_whose_child_is_killed_is_unknown(says, convention, body):
    [finding] = says(body, convention=convention)
    assert finding.outcome == "unknown" and "ended by signal" in finding.message


@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize(
    "command",
    [
        ["dash", "-c", "/bin/true; /bin/true"],
        ["dash", "-c", "exec 2>&1; /bin/true; /bin/true"],
        ["bash", "-c", "/bin/true; /bin/true"],  # which tries again until the timeout
        ["/usr/bin/python3", "-c", "import subprocess; subprocess.run('true')"],
        ["timeout", "5", "true"],
    ],
    ids=["dash", "joined", "bash", "python", "timeout"],
)
def test_a_script_that_cannot_fork_is_unknown(convention, command):
    [finding] = run(make("script", command=[*CANNOT_FORK, *command], convention=convention, timeout="2s"))
    assert finding.outcome == "unknown" and "could not start a process" in finding.message


@pytest.mark.parametrize(
    "body",
    [
        "exit 128",
        "exit 255",
        "timeout 0.01 sleep 60",
        "timeout -s KILL 0.01 sleep 60 || exit 1",
        "echo 'cannot fork'; exit 1",
        "echo 'Jan 1 10:00:00 gpu1 sshd[7]: error: fork: Cannot allocate memory' >&2; exit 1",
        "echo 'bash: fork: retry: Resource temporarily unavailable' >&2; echo 'no licence'; exit 1",
    ],
)
def test_what_only_looks_like_an_interruption_fails(says, body):
    assert brief(says(body)) == ["fail node script-failed"]


@pytest.mark.parametrize(
    ("ending", "last"),
    [
        ("kill -9 $$", "unknown node"),
        ("exit 137", "unknown node"),
        ("no-such-program", "unknown node"),
        ("exit 0", "unknown node"),
        ("sleep 60", "fail node script-timeout"),
    ],
)
@pytest.mark.parametrize(
    "text",
    [
        f'{json.dumps(GOOD)}\n{json.dumps(BAD)}\n{{"outcome": "fa',
        json.dumps({"findings": [GOOD, BAD, BAD]}, indent=2)[:-30],
    ],
    ids=["lines", "object"],
)
def test_failures_that_were_printed_whole_still_count(says, text, ending, last):
    assert brief(says(f"echo '{text}'; {ending}", timeout="2s")) == ["fail gpu:0000:3b:00 too-hot", last]


@pytest.mark.parametrize("body", ["exit 137", "kill -9 $$", f"exec {' '.join(CANNOT_FORK)} dash -c '/bin/true; :'"])
def test_a_users_health_check_fails_all_the_same(tmp_path, body):
    [check] = health_checks([script(tmp_path / "mine.sh", body)], 60).values()
    assert [finding.outcome for finding in run(check)] == ["fail"]


@pytest.mark.parametrize(
    "body",
    [
        "echo checking; SECRET-tool",
        """echo '{"outcome": "SECRET"}'""",
        """echo '{"outcome": "fail", "remedy": "SECRET"}'""",
        """echo '{"outcome": "fail", "evidence": "SECRET"'; exit 1""",
        """printf '[\\n{\\n"evidence": "SECRET",\\n"outcome": 1}]'; exit 1""",
        "exec bash -xc 'x=$(y=$(: SECRET)); exit 1' 2>&1 | head -1",
    ],
)
def test_only_the_message_is_public(tmp_path, body):
    check = make("script", command=[script(tmp_path / "check.sh", body)])
    [finding] = run(check)
    assert "secret" not in finding.message.lower()
    assert "SECRET" in finding.evidence and b"SECRET" in asyncio.run(check.evidence(Host()))


def test_arguments_and_the_folder_are_not_public(tmp_path):
    (theirs := Path(script(tmp_path / "SECRET.sh", ""))).chmod(0o777)
    refused = [{"command": ["sh", str(theirs)]}] if os.geteuid() == 0 else []
    for options in ({"command": ["sh", "/no/SECRET"]}, {"command": ["true"], "folder": "/no/SECRET"}, *refused):
        [finding] = run(make("script", **options))
        assert finding.outcome == "unknown" and "SECRET" not in finding.message


@pytest.fixture
def listing(tmp_path):
    """Makes a check, and a function that runs it once with these bad subjects beside one that passes."""

    def new(**options):
        check = make("script", command=["cat", str(tmp_path / "findings")], **options)

        def finds(*bad):
            findings = [GOOD, *({"outcome": "fail", "subject": subject} for subject in bad)]
            (tmp_path / "findings").write_text(json.dumps(findings))
            return [finding.subject for finding in run(check) if finding.outcome == "unknown"]

        return check, finds

    return new


@pytest.mark.parametrize("forget", [False, True])
def test_any_clear_ends_the_wait_for_a_subject(listing, forget):
    check, finds = listing()
    finds("disk:a")
    assert finds() == ["disk:a"]
    check.cleared("disk:a", forget=forget)
    assert finds() == []


@pytest.mark.parametrize(("fail_after", "runs", "repeats"), [(2, 2, 1), (1, 3, 1), (2, 9, 1), (2, 4, 3)])
def test_made_up_names_are_not_waited_for_but_real_ones_are(listing, fail_after, runs, repeats):
    check, finds = listing(fail_after=fail_after)
    finds("disk:a")
    finds()
    for number in sorted([*range(runs)] * repeats):
        finds(f"job:{number}")
    assert finds() == [*check.notes.seen] == ["disk:a"]


def test_a_subject_that_vanishes_as_another_fails_is_still_waited_for(listing):
    _, finds = listing()
    for subject in ("disk:a", "disk:a", "disk:b", "disk:b", "gpu:3b:00", "gpu:5e:00", "gpu:86:00"):
        finds(subject)
    for number in range(3):
        finds(f"job:{number}")
    assert finds() == ["disk:a", "disk:b", "gpu:0000:3b:00", "gpu:0000:5e:00", "gpu:0000:86:00"]


def test_a_full_memory_takes_new_subjects(listing):
    check, finds = listing()
    finds(*(f"disk:{number}" for number in range(300)))
    finds()
    finds("disk:new")
    assert "disk:new" in check.notes.seen and len(check.notes.seen) == 256


def test_a_script_begins_only_once_it_would_die_with_us(says, monkeypatch, tmp_path):
    def arm_late(read_end, group):
        stat = Path(f"/proc/{group}/stat")
        until(lambda: ProcStat(stat.read_bytes()).state in (b"S", b"Z"))  # it waits, or has ended
        (tmp_path / "armed").touch()

    monkeypatch.setattr("nodevet.runtime.children._die_with_pipe", arm_late)
    assert [each.outcome for each in says(f"test -e {tmp_path}/armed")] == ["pass"]


def _measuring(outcome, **fields):
    finding = {"outcome": outcome, "measurements": [{"name": "gemm", "value": 640.5, "better": "higher", **fields}]}
    return run(make("script", command=["echo", json.dumps(finding)]))


def test_no_measurement_hides_another_of_the_same_name():
    findings = [{"outcome": "pass", "measurements": [{"name": "gemm", "value": value}]} for value in (1, 640)]
    (finding,) = run(make("script", command=["echo", json.dumps(findings)]))
    assert finding.outcome == "unknown" and "same subject and name" in finding.message


def test_a_measurement_as_people_write_it():
    (finding,) = _measuring("pass", value="640.5", better=" Higher", unit="TFLOP/s")
    assert finding.measurements == (Measurement("gemm", 640.5, "TFLOP/s", Better.HIGHER),)


@pytest.mark.parametrize(
    "mistake",
    [{"value": v} for v in (float("nan"), float("inf"), "fast", None, True, 10**400)]
    + [{"better": "more"}, {"name": " "}, {"tolerance": -1}, {"tolerance": 15}],
)
def test_a_bad_measurement_is_no_pass_and_hides_no_failure(mistake):
    (finding,) = _measuring("pass", **mistake)
    assert finding.outcome == "unknown" and "measurement" in finding.message
    assert "fail node script-failed" in brief(_measuring("fail", **mistake))
