import pytest
from checks.parts import script
from machine import run

from nodevet.checks.script import CommandLine
from nodevet.jobs.health_check import HealthCheck


@pytest.mark.parametrize(
    ("body", "outcome"),
    [
        ("no-such-program", "fail"),
        ("/etc/passwd", "fail"),
        ("kill -ABRT $$", "fail"),
        ("exit 137", "fail"),
        ("""echo '{"outcome": "pass"}'; exit 3""", "fail"),
        ("""echo '{"outcome": "fail", "remedy": "restart_job"}'; exit 1""", "fail"),
        ("echo 'sh: 1: Cannot fork' >&2", "pass"),
    ],
    ids=["127", "126", "abort", "137", "a pass", "a job's error", "0"],
)
def test_a_users_script_fails_on_any_end_but_0(tmp_path, body, outcome):
    last = run(HealthCheck(command=CommandLine([str(script(tmp_path / "check.sh", body))])))[-1]
    assert (last.outcome, last.remedy) == (outcome, "investigate" if outcome == "fail" else "none")
