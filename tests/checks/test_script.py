import json
import os
import signal
from pathlib import Path

import pytest
from checks.parts import as_root, eventually, script, state_of
from machine import brief, make, run

from nodevet.errors import BadInput
from nodevet.model import MAX_EVIDENCE, MAX_MESSAGE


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
    assert brief(says("yes", timeout="500ms")) == ["fail node script-timeout"]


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
