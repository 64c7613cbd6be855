"""`nodevet nhc`. The statuses and the lines that begin with ERROR are those of NHC 1.4.3 on the same files."""

import os
import signal
import subprocess

import pytest
from agents import NODEVET, nodevet, until
from slurm.standin import Slurm

FAILED = "ERROR:  nhc:  Health check failed:  "
SITE = """
function check_mine() { mcheck "$1" '/^a/' || { die 3 "$FUNCNAME: bad $1"; return 1; }; }
check_hw_eth() { die 7 "the site's own"; }
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "scripts").mkdir()
    (tmp_path / "scripts/site.nhc").write_text(SITE)

    def run(*lines, args=()):
        (tmp_path / "nhc.conf").write_text("".join(f"{line}\n" for line in lines))
        done = nodevet("nhc", "-D", tmp_path, "-l", tmp_path / "log", *args, "MARK_OFFLINE=0")
        assert "Traceback" not in done.stderr
        return done.returncode, done.stdout.splitlines()

    return run


@pytest.mark.parametrize(
    ("lines", "status", "message"),
    [
        (["* || check_mine abc", "other* || false", "FOO=bar"], 0, None),
        (["* || check_mine x", "* || touch never"], 3, "check_mine: bad x"),
        (["* || false"], 1, "Check false returned 1"),
        (["* || nosuch"], 127, "Check nosuch returned 127"),
        (["* || check_hw_eth lo"], 7, "the site's own"),
        (["* || A=2", "* || export B=$((A*2))", "* || test $(printenv B) = 4 && ! printenv A"], 0, None),
        (["* || declare -a L=(x y)", "* || f() { die 5 ${L[1]}; }", "* || f"], 5, "y"),
        (["* || test $HW_CORES -gt 0 -a $HW_RAM_TOTAL -gt 0"], 0, None),
        (["* || P=/etc/passwd", "* || if true; then check_file_test -d $P; fi"], 1, "check_file_test:  "),
        (["* || (die 1 inner); true"], 0, None),
        (["* || exit 4"], 4, None),
        (["* || mcheck 'temp 55' '/temp ([0-9]+)/' && die 2 ${BASH_REMATCH[1]}"], 2, "55"),
        (
            ["* || for n in {1..8}; do check_hw_cpuinfo & P+=($!); done; for p in ${P[*]}; do wait $p || die; done"],
            0,
            None,
        ),
        (["* || check_cmd_status -r 0 check_mine abc", "* || check_cmd_status -r 1 command -v no-such"], 0, None),
    ],
)
def test_status_and_message(run, lines, status, message):
    got, said = run(*lines)
    assert got == status
    assert [line[: len(FAILED + (message or ""))] for line in said] == ([FAILED + message] if message else [])


def test_check_all_counts_only_die(run):
    status, said = run("* || check_mine x", "* || false", "* || die 9 two", args=["-a"])
    assert (status, said[1:]) == (2, [f"{FAILED}two", "ERROR:  nhc:  2 health checks failed."])


def test_a_timeout_names_the_line_and_leaves_nothing(run, tmp_path):
    line = f"sleep 600 & echo $! > {tmp_path}/pid; wait"
    assert run(f"* || {line}", args=["-t", "4"]) == (142, [f'{FAILED}Script timed out while executing "{line}".'])
    stat = f"/proc/{(tmp_path / 'pid').read_text().strip()}/stat"
    until(lambda: subprocess.run(["grep", "-qs", ") [RS] ", stat]).returncode, "the sleep to end")


def test_a_link_is_a_context_and_a_signal_a_failure(tmp_path):
    (link := tmp_path / "nhc-epilog").symlink_to(NODEVET[0])
    (tmp_path / "nhc-epilog.conf").write_text("* || echo $NAME $GIVEN; sleep 600")
    command = link, "-D", tmp_path, "-l", "-", "GIVEN=a b", "MARK_OFFLINE=0"
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | {"SILENT": "1"}) as process:
        assert process.stdout.readline() == "nhc-epilog a b\n"
        process.send_signal(signal.SIGTERM)
        assert process.stdout.read() == "ERROR:  nhc-epilog:  Health check failed:  Terminated by signal SIGTERM.\n"
    assert process.returncode == 143


def test_detached_mode_answers_with_the_previous_run(run, tmp_path):
    args = "-q", "DETACHED_MODE=1", f"RESULTFILE={tmp_path}/result"
    assert run("* || die 6 late", args=args) == (0, [])
    until(lambda: (tmp_path / "result").exists() and (tmp_path / "result").read_text(), "the background run")
    assert run("* || die 6 late", args=args) == (6, ["ERROR Health check failed:  late"])
    until((tmp_path / "result").exists, "the second background run")


def test_another_resource_manager_is_told_through_its_helpers(tmp_path):
    (tmp_path / "nhc.conf").write_text("* || die 1 'a $(b)'")
    done = nodevet("nhc", "-D", tmp_path, "-l", "-", "NHC_RM=pbs", "OFFLINE_NODE=echo offline")
    assert done.stdout.endswith(f"offline {os.uname().nodename} a $(b)\n")


@pytest.mark.parametrize("line", ["die 1", "die 'no code'", "true | die 1 inner || true"])
def test_no_die_ever_resumes_a_node(tmp_path, line):
    (tmp_path / "nhc.conf").write_text(f"* || {line}")
    marks = "NHC_RM=pbs", "OFFLINE_NODE=echo offline", "ONLINE_NODE=echo online"
    said = nodevet("nhc", "-D", tmp_path, "-l", "-", *marks).stdout
    assert ("offline" in said, "online" in said) == (line.startswith("die"), False)


def test_an_exit_trap_runs_and_a_latin_1_byte_hangs_nothing(run, tmp_path):
    (tmp_path / "other.conf").write_bytes(f"* || trap 'touch {tmp_path}/ended' EXIT # caf\xe9".encode("latin-1"))
    assert run(args=["-c", tmp_path / "other.conf"]) == (0, [])
    assert (tmp_path / "ended").exists()


def test_mistakes(run, tmp_path):
    assert run(args=["-z"]) == run(args=["-t", "soon"]) == run(args=["nhc.conf"]) == (10, [])
    assert run(args=["-l", "/proc/nowhere"]) == (1, [])
    assert run(args=["-c", "missing"]) == (0, [])
    assert "there is no missing" in (tmp_path / "log").read_text()


@pytest.mark.parametrize(
    ("text", "mark"),
    [
        ("", None),
        ('* || export PATH="$PATH:/opt/bin"', None),
        ("other* || false", "online"),
        ("* || check_cmd_output -m ok /bin/echo --password=hunter2", "offline"),
        ("* || test -e /hunter2", "offline"),
    ],
)
def test_the_scheduler_gets_no_arguments_and_no_resume_without_a_check(tmp_path, text, mark):
    (tmp_path / "nhc.conf").write_text(text)
    marks = "NHC_RM=pbs", "OFFLINE_NODE=echo offline", "ONLINE_NODE=echo online"
    said = nodevet("nhc", "-D", tmp_path, "-l", "-", *marks).stdout
    calls = [line for line in said.splitlines() if line.startswith(("online", "offline"))]
    assert [call.split()[0] for call in calls] == [mark] * bool(mark) and "hunter2" not in "".join(calls)


def test_slurm_is_told_and_its_trouble_changes_no_status(tmp_path):
    slurm = Slurm(tmp_path / "slurm")
    where = f"SLURM_SCONTROL={slurm.folder}/scontrol", f"SLURM_CONF={slurm.folder}/slurm.conf", "SLURMD_NODENAME=gpu017"

    def run(line):
        (tmp_path / "nhc.conf").write_text(f"* || {line}\n")
        return nodevet("nhc", "-D", tmp_path, "-l", "-", "NHC_RM=slurm", *where)

    assert (run("die 3 fan").returncode, slurm.reason) == (3, "NHC: fan")
    assert (run("true").returncode, slurm.reason) == (0, "none")
    slurm.set(before="exit 1")
    done = run("die 3 fan")
    assert (done.returncode, "Slurm was not told" in done.stdout) == (3, True)
