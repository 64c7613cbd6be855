import os
from datetime import UTC, datetime
from pathlib import Path

import pytest

from nodevet.checks.kernel.interpreter import Interpreter, InterpreterState
from nodevet.checks.kernel.rules import Rules
from nodevet.checks.kernel.xids import judge_xid
from nodevet.errors import BadInput

NOW = datetime(2026, 3, 2, tzinfo=UTC)
PUMP = """
[rules.pump-stalled]
pattern = '^acme (?P<pump>\\w+): stalled$'
recovery = 'acme (?P<pump>\\w+): running'
subject = "pump:{pump}"
message = "{pump} has stalled"
count = 2
within = "1m"
cleared-by = "cooling"
shared = true
"""
NEW = "[rules.a]\nmessage = 'm'\n"


@pytest.fixture
def load(tmp_path):
    def load(*texts):
        for index, text in enumerate(texts):
            (tmp_path / f"{index}.toml").write_bytes(text.encode())
        return Rules.load([tmp_path / f"{index}.toml" for index in range(len(texts))])

    return load


def gist(rules, message):
    return [f"{f.outcome} {f.remedy}" for f in Interpreter(rules, InterpreterState()).read(message, 0.0, NOW)]


def test_a_new_rule_counts_in_its_window_and_recovers(load):
    rules = load("\ufeff" + PUMP.replace("\n", "\r\n"))
    read = Interpreter(rules, InterpreterState()).read
    assert read("acme p0: stalled", 0, NOW) == read("acme p1: stalled", 1, NOW) == []
    assert read("acme p0: stalled", 100, NOW) == []
    (fault,) = read("acme p0: stalled", 130, NOW)
    assert (fault.subject, fault.outcome, fault.code) == ("pump:p0", "fail", "pump-stalled")
    assert (fault.message, fault.shared) == ("p0 has stalled", True)
    assert (fault.occurrence.recovers, fault.occurrence.cleared_by) == (True, "cooling")
    (recovery,) = read("acme p0: running", 131, NOW)
    assert (recovery.subject, recovery.outcome, recovery.code) == ("pump:p0", "pass", "pump-stalled")
    assert read("acme p0: stalled", 132, NOW) == []


@pytest.mark.parametrize(
    "pattern",
    ["^acme: a$", r"\Aacme: a\z", "^b|^acme: a", "(?i)^ACME", r"acme[^$^]\s[[:alpha:]$]", ".*?me: a", "acm(?:é|e)"],
)
def test_the_prefilter_finds_a_sites_pattern_behind_any_prefix(load, pattern):
    rules = load(f"{NEW}pattern = '{pattern}'")
    assert rules.prefilter.search(b"one\r\n[ 1.5] acme: a\r\nthree\r\n")
    assert not rules.prefilter.search(b"one\r\nthree\r\n")
    assert gist(rules, "acme: a") == ["fail investigate"]


@pytest.mark.parametrize("pattern", ["%{nvrm}b|acme: a", "%{nvrm}(b)|acme: a", "%{nvrm}[(]|acme: a", "%{address}?acme"])
def test_a_pattern_need_not_match_the_piece_that_it_starts_with(load, pattern):
    rules = load(f"{NEW}pattern = '{pattern}'")
    assert rules.prefilter.search(b"[ 1.5] acme: a") and gist(rules, "acme: a") == ["fail investigate"]


@pytest.mark.parametrize(("times", "expected"), [("4", []), ("5", ["fail investigate"]), ("0", []), ("x", [])])
def test_a_line_counts_as_often_as_it_says(load, times, expected):
    assert gist(load(NEW + "pattern = 'acme: (?P<times>.+) errors'\ncount = 5"), f"acme: {times} errors") == expected


def test_later_files_change_rules_key_by_key(load):
    hung = "nfs: server a not responding, still trying"
    milder, off = "[rules.nfs_not_responding]\nseverity = 'warning'", "[rules.nfs-not-responding]\nenabled = false"
    assert gist(load(milder), hung) == ["warn investigate"]
    assert gist(load(milder, off), hung) == []
    assert gist(load("[rules.a]\npattern = 'nfs: server a '\nseverity = 'harmless'"), hung) == []


def test_a_loose_rule_is_not_shown_a_crashed_programs_file_name(load):
    crash = "a[7]: segfault at 0 ip 1 sp 2 error 4 in pump failure[1000+2000]"
    assert gist(load(NEW + "pattern = '.*pump failure'"), crash) == ["warn restart_job"]


@pytest.mark.parametrize(
    ("table", "number", "expected"),
    [
        ("[xids.109]\nremedy = 'restart_job'", 109, ["warn restart_job"]),
        ("[xids.13]\nseverity = 'critical'", 13, ["fail investigate"]),
        ("[xids.45]\nremedy = 'reset_gpu'", 45, ["fail reset_gpu"]),
        ("[xids.63]\nseverity = 'critical'", 63, ["fail reset_gpu"]),
        ("[xids.79]\nenabled = false", 79, []),
        ("[xids.149]\nremedy = 'reboot'\nseverity = 'critical'", 149, ["fail reboot"]),
        ("[xids.default]\nseverity = 'critical'", 500, ["fail investigate"]),
        ("[xids.500]\nseverity = 'harmless'", 500, []),
        ("[xids.39]\nenabled = false", 40, ["warn restart_job"]),
    ],
)
def test_an_xid_changes_for_the_log_and_for_nvml(load, table, number, expected):
    rules = load(table)
    assert gist(rules, f"NVRM: Xid (PCI:0000:3b:00): {number}, text") == expected
    event = judge_xid(rules, "gpu:0000:3b:00", number, NOW)
    assert ([f"{event.outcome} {event.remedy}"] if event else []) == expected


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[rule.a]", "rule: unknown key; did you mean 'rules'"),
        ("[[rules]]", "rules: must be a table"),
        ("[rules.soft-lokup]\ncount = 2", "did you mean 'soft-lockup'"),
        ("[rules.oom]\nremdy = 'none'", "rules.oom.remdy: unknown key; did you mean 'remedy'"),
        ("[rules.oom]\nremedy = 'rebot'", "did you mean 'reboot'"),
        ("[rules.oom]\ncount = 0", "rules.oom.count: must be from 1"),
        ("[rules.oom]\nlasts = 0", "rules.oom.lasts: must be longer"),
        ("[rules.oom]\nexcuses = ['fs-corupt']", "did you mean 'fs-corrupt'"),
        ("[rules.oom]\ncounts_toward = ['oom']", "rules.oom.counts_toward: the pattern has no group"),
        ("[rules.iommu-faults-suppressed]\ncounts_toward = ['iommu-fault']", "did you mean 'iommu-faults'"),
        ("[rules.oom]\nrecovery_within = '5s'", "has no effect without `recovery`"),
        ("[rules.a]\npattern = 'a'", "rules.a.message: this key is required"),
        (NEW, "rules.a.pattern: this key is required"),
        (NEW + "pattern = []", "needs at least one"),
        (NEW + "pattern = 3", "must be a pattern"),
        (NEW + "pattern = '(?=a)'", "rules.a.pattern: not an RE2 pattern"),
        (NEW + "pattern = 'a*'", "matches an empty line"),
        (NEW + "pattern = '%{adress}'", "did you mean 'address'"),
        (NEW + "pattern = '(?P<disk>a)'\nsubject = 'disk:{dsk}'", "did you mean 'disk'"),
        (NEW + "pattern = 'failed'\nexample = 'pump failed'", "rules.a.example"),
        ("[xids.seven]", "expected an Xid's number"),
        ("[xids.7]\npattern = 'a'", "xids.7.pattern: unknown key"),
        ("[rules", "not valid TOML"),
    ],
)
def test_a_mistake_names_its_file_and_key(load, capfd, text, said):
    with pytest.raises(BadInput, match=r"0\.toml") as error:
        load(text)
    assert said in str(error.value)
    assert capfd.readouterr().err == ""


def test_a_missing_file_is_bad_input(tmp_path):
    with pytest.raises(BadInput, match="cannot read the rules"):
        Rules.load([tmp_path / "none.toml"])


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_root_refuses_a_file_that_others_can_write(tmp_path):
    (path := tmp_path / "rules.toml").write_text(PUMP)
    path.chmod(0o666)
    with pytest.raises(BadInput, match="root refuses"):
        Rules.load([path])


def test_the_example_in_the_manual_loads(load):
    page = (Path(__file__).parents[2] / "docs/reference/kernel-rules.md").read_text()
    assert "pump-stalled" in load(page.split("```toml")[1].split("```")[0]).rules
