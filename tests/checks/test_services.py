"""systemd_unit, kerberos and clock."""

import errno
import time

import pytest
from checks.parts import script
from machine import brief, make, run

from nodevet.host import Host, probe_pool


@pytest.mark.parametrize(
    ("load", "state", "substate", "down_for", "expected"),
    [
        ("loaded", "active", "running", None, "pass service:slurmd"),
        ("loaded", "reloading", "reload", None, "pass service:slurmd"),
        ("loaded", "inactive", "dead", 1, "fail service:slurmd unit-inactive"),
        ("loaded", "failed", "failed", 1, "fail service:slurmd unit-failed"),
        ("not-found", "inactive", "dead", None, "fail service:slurmd unit-missing"),
        ("loaded", "activating", "start", None, "fail service:slurmd unit-inactive"),
        ("loaded", "activating", "start", 0, "unknown service:slurmd"),
        ("loaded", "deactivating", "stop", 0, "unknown service:slurmd"),
        ("loaded", "activating", "start", 11, "fail service:slurmd unit-inactive"),
        ("loaded", "activating", "auto-restart", 1, "fail service:slurmd unit-failed"),
    ],
)
def test_the_states_of_a_unit(programs, load, state, substate, down_for, expected):
    left = 0 if down_for is None else int((time.monotonic() - down_for) * 1e6)
    said = f"LoadState={load} ActiveState={state} SubState={substate} ActiveExitTimestampMonotonic={left}"
    script(programs / "systemctl", f'[ "$1 $4" = "show slurmd.service" ] && printf "%s\\n" {said}')
    assert brief(run(make("systemd_unit", unit="slurmd.service", restart_within="10s"))) == [expected]


@pytest.mark.parametrize(("said", "status"), [("System has not been booted with systemd", 1), ("Running in chroot", 0)])
def test_no_systemd_is_unknown(programs, said, status):
    script(programs / "systemctl", f"echo {said} >&2; exit {status}")
    [finding] = run(make("systemd_unit", unit="sshd"))
    assert (finding.outcome, finding.message) == ("unknown", f"cannot ask systemd about sshd: {said}")


def test_missing_programs_are_unknown(programs):
    assert brief(run(make("systemd_unit", unit="sshd"))) == ["unknown service:sshd"]
    assert brief(run(make("kerberos"))) == ["unknown kerberos:default"]


def test_klist_is_asked_about_the_cache(programs):
    script(programs / "klist", '[ "$1 $KRB5CCNAME" = "-s FILE:/good" ]')
    assert brief(run(make("kerberos", cache="FILE:/good"))) == ["pass kerberos:FILE:/good"]
    assert brief(run(make("kerberos", cache="FILE:/old"))) == ["fail kerberos:FILE:/old ticket-invalid"]


@pytest.mark.parametrize(
    ("body", "timeout", "outcome"),
    [
        ("kill -9 $$", "30s", "unknown"),
        ("echo 'klist: fork: Cannot allocate memory' >&2; exit 1", "30s", "unknown"),
        ("echo 'klist: fork: retry: Resource temporarily unavailable' >&2; exec /bin/sleep 60", "2s", "unknown"),
        ("exec /bin/sleep 60", "1s", "fail"),
    ],
)
def test_a_klist_that_crashes_or_hangs(programs, body, timeout, outcome):
    script(programs / "klist", body)
    assert [finding.outcome for finding in run(make("kerberos", timeout=timeout))] == [outcome]


@pytest.fixture
def clock_says(monkeypatch):
    def ask(check, answer):
        async def probe(host, subject, function):
            if isinstance(answer, OSError):
                raise answer
            return answer * 1e6

        monkeypatch.setattr(Host, "probe", probe)
        return run(check)[0].outcome

    return ask


def test_a_required_clock(clock_says):
    check = make("clock", max_error="1s")
    answers = [16.0, 0.02, 1.5, OSError(errno.EPERM, "no")]
    assert [clock_says(check, answer) for answer in answers] == ["fail", "pass", "fail", "unknown"]


def test_an_optional_clock_counts_once_it_has_been_synchronised(clock_says):
    check = make("clock", required=False)
    answers = [OSError(errno.EPERM, "no"), 16.0, 0.02, 16.0]
    assert [clock_says(check, answer) for answer in answers] == ["skip", "skip", "pass", "fail"]


@pytest.mark.parametrize("command", [("/no/python",), ("/bin/sh", "-c", "kill -9 $$")], ids=["unstarted", "killed"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("clock", {"required": False}),
        ("mount", {"path": "/"}),
        ("file", {"path": "/"}),
        ("tcp_port", {"port": 1}),
        ("process", {"name": "slurmd"}),
        ("script", {"command": "false"}),
    ],
)
def test_without_a_probe_child_a_check_is_unknown(monkeypatch, command, kind, options):
    monkeypatch.setattr(probe_pool, "_COMMAND", command)
    assert [finding.outcome for finding in run(make(kind, **options))] == ["unknown"]


def test_the_real_kernel_is_asked():
    [finding] = run(make("clock"))
    if finding.message.startswith("adjtimex:"):
        pytest.skip("this sandbox forbids adjtimex")
    assert brief([finding]) in (["pass clock"], ["fail clock clock-unsynchronised"])
