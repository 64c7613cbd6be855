import bz2
import gzip
import io
import json
import lzma
import os
import random
import tarfile
import tracemalloc
from functools import partial
from itertools import repeat
from pathlib import Path

import pytest
import re2
from agents import nodevet

from nodevet.checks.kernel import scan as logs
from nodevet.checks.kernel import unpack as unpacking
from nodevet.checks.kernel.lines import LogReader
from nodevet.checks.kernel.rules import Rules
from nodevet.checks.kernel.unpack import PIECE, unpack
from nodevet.errors import BadInput

CASES = [json.loads(line) for line in Path(__file__).with_name("cases.jsonl").read_text().splitlines()]
RULES = Rules.load(())
LOST = "NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus."
WORN = "NVRM: Xid (PCI:0000:1b:00): 64, Row Remapper Error: (0x5a17c2300) - All reserved rows for bank are remapped"
BUG = "NVRM: Xid (PCI:0000:2d:00): 31, pid={}, name=train, Ch 00000008, intr 00000000. MMU Fault: ENGINE GRAPHICS"
BANNER = "Linux version 6.8.0-45-generic (buildd@lcy02)"


def scan(log):
    return logs.scan(unpack(io.BytesIO(log if isinstance(log, bytes) else log.encode())), RULES)


def verdict(log):
    [only] = scan(log).verdicts
    return only


def codes(faults):
    return [fault.code for fault in faults]


def syslog(*lines):
    """Each line is a host and a message, a minute after the one before."""
    return "".join(f"2026-03-09T09:{n:02}:00+00:00 {host} kernel: {text}\n" for n, (host, text) in enumerate(lines))


def hanging(prefix, message):
    return prefix + message.replace("\n", "\n" + " " * len(prefix)) + "\n"


def kmsg(message):
    return message.replace("\n", "\\x0a")


FORMS = {
    "dmesg": lambda t, m: hanging(f"[{t:12.6f}] ", m),
    "dmesg -x, in colour, by pdsh": lambda t, m: "".join(
        f"gpu07: {line}\r\n" for line in hanging(f"kern  :err   : [{t:12.6f}] ", m).splitlines()
    ).replace("NVRM: ", "\x1b[33mNVRM: \x1b[0m"),
    "kmsg": lambda t, m: f"3,1,{t * 1e6:.0f},-;{kmsg(m)}\n SUBSYSTEM=pci\n",
    "journalctl": lambda t, m: hanging(f"{1773046807 + t:.6f} n1 kernel: ", m),
    "syslog, by grep": lambda t, m: (
        f"kern.log:7:Mar  9 09:00:07 n1 kernel: [{t:.6f}] " + m.replace("\n", "#012") + "\n"
    ),
    "kubectl": lambda t, m: "".join(f"[pod/a/b] {line}\n" for line in hanging(f"[{t:12.6f}] ", m).splitlines()),
    "dmesg --json": lambda t, m: f'{{"dmesg": [{{"pri": 3, "time": {t:.6f}, "msg": {json.dumps(m)}}}]}}\n',
    "quoted": lambda t, m: "".join(f"> {line}\n" for line in hanging(f"[{t:12.6f}] ", m).splitlines()),
}


def rewrapped(log, form):
    reader = LogReader(re2.compile(b"."), strict=False)
    records = reader.feed(log.encode()) + reader.flush()
    seconds = [record.uptime or record.time.timestamp() for record in records]
    return "".join(form(5000 + t - seconds[0], r.message) for t, r in zip(seconds, records, strict=True))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_a_case_in_every_form(case):
    found = verdict(case["log"])
    assert (found.state == "unhealthy", found.remedy) == (case["node_fault"], case["remedy"])
    if case["xid"] and case["remedy"] != "none":
        first = (found.faults if case["node_fault"] else found.job_errors)[0]
        assert (first.code, first.subject) == (f"xid-{case['xid']}", f"gpu:{case['pci']}")
    for name, form in FORMS.items():
        again = verdict(rewrapped(case["log"], form))
        assert (again.state, again.remedy, codes(again.faults)) == (found.state, found.remedy, codes(found.faults)), (
            name
        )
        assert codes(again.job_errors) == codes(found.job_errors), name


def test_hosts_are_kept_apart():
    found = scan(syslog(("n1", LOST), ("n2", BUG.format(1)), ("n3", BANNER), ("n2", BANNER))).verdicts
    assert [(v.node, v.state, v.remedy) for v in found] == [
        ("n1", "unhealthy", "reboot"),
        ("n2", "healthy", "restart_job"),
    ]


def test_one_hosts_recovery_is_not_anothers():
    down, up = "nfs: server homes not responding, still trying", "nfs: server homes OK"
    log = syslog(*[("n1", down), ("n2", down)] * 5, ("n2", up))
    assert [found.node for found in scan(log).verdicts] == ["n1"]
    assert verdict(syslog(*[("n1", down)] * 5, ("n1", up), *[("n1", down)] * 5)).state == "unhealthy"


@pytest.mark.parametrize(
    "log",
    [
        syslog(("n1", LOST), ("n1", BANNER)),
        syslog(("n1", LOST)) + "-- Boot 0123abcd --\n2026-03-09T10:00:00+00:00 n1 systemd[1]: Started.\n",
        f"[9000.000000] {LOST}\n[    0.000000] {BANNER}\n",
        f"[9000.000000] {LOST}\n[   30.000000] {BUG.format(1)}\n",
    ],
)
def test_a_fault_of_an_earlier_boot_is_listed_apart(log):
    found = verdict(log)
    assert (found.state, found.faults, codes(found.earlier)) == ("healthy", (), ["xid-79"])


def test_worn_hardware_outlives_a_boot_and_a_fault_can_return():
    found = verdict(syslog(("n1", WORN), *[("n1", LOST), ("n1", BANNER)] * 3, ("n1", LOST)))
    assert [(fault.code, fault.remedy) for fault in found.faults] == [("xid-64", "replace"), ("xid-79", "reboot")]
    assert [f"{fault.since:%H:%M}" for fault in (*found.faults, *found.earlier)] == ["09:00", "09:07", "09:05"]


def test_an_older_boot_further_down_ends_nothing():
    newest_first = "".join(reversed(syslog(("n1", BANNER), ("n1", LOST)).splitlines(keepends=True)))
    assert verdict(newest_first).state == "unhealthy"


def test_job_errors_are_counted():
    log = syslog(("n1", BUG.format(1)), ("n1", LOST), ("n1", f"message repeated 500 times: [ {BUG.format(2)}]"))
    found = verdict(log)
    assert (found.remedy, [(error.code, error.count) for error in found.job_errors]) == ("reboot", [("xid-31", 501)])


def test_a_storm_is_one_fault_in_constant_memory():
    piece = (f"[9000.000000] {LOST}\n" + "[9000.000001] eth0: renamed from tmp1234\n" * 200).encode() * 20
    tracemalloc.start()
    [found] = logs.scan(repeat(piece, 200), RULES).verdicts
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert codes(found.faults) == ["xid-79"]
    assert peak < 10 * len(piece)


def test_what_is_listed_is_bounded(monkeypatch):
    monkeypatch.setattr(logs, "MAX_HOSTS", 3)
    errors = verdict("".join(BUG.format(1).replace("0000:", f"{n:04x}:") + "\n" for n in range(1000))).job_errors
    assert (len(errors), sum(error.count for error in errors)) == (logs.MAX_LISTED + 1, 1000)
    with pytest.raises(BadInput, match="more than 3 hosts"):
        scan(syslog(*((f"n{n}", LOST) for n in range(4))))


LOG = f"[1.000000] usb 1-1: Produkt: Gerät\n[2.000000] {LOST}\n".encode()
PACKED = {
    "gzip": gzip.compress(LOG),
    "members": gzip.compress(LOG[:60]) + gzip.compress(b"") + gzip.compress(LOG[60:]) + b"\0" * 9,
    "large": gzip.compress(b"[0.500000] all is well\n" * PIECE + LOG),
    "xz": lzma.compress(LOG, preset=0),
    "xz streams": lzma.compress(LOG[:60], preset=0) + b"\0" * 8 + lzma.compress(LOG[60:], preset=0),
    "bzip2": bz2.compress(LOG),
    "bzip2 streams": bz2.compress(LOG[:1]) + bz2.compress(b"") + bz2.compress(LOG[1:]),
    "large bzip2": bz2.compress(b"[0.500000] all is well\n" * 5000 + LOG),
    "a hole": LOG.replace(b"\n", b"\n" + b"\0" * 300_000),
    "utf-16": LOG.decode().encode("utf-16"),
    "utf-16 with no mark": LOG.decode().encode("utf-16-le"),
    "gzipped utf-16": gzip.compress(f"\ufeff{LOG.decode()}".encode("utf-16-be")),
    "cr": LOG.replace(b"\n", b"\r"),
    "garbage": LOG + random.Random(0).randbytes(5000),
}


@pytest.mark.parametrize("name", PACKED)
def test_packings(name):
    assert codes(verdict(PACKED[name]).faults) == ["xid-79"]


@pytest.mark.parametrize("pack", [gzip.compress, bz2.compress, partial(lzma.compress, preset=0)])
def test_data_that_is_cut_short_gives_what_there_is_and_is_never_healthy(pack):
    result = scan(pack(LOG)[:-4])
    assert (result.verdicts[0].state, "cut short" in result.notes[0]) == ("unhealthy", True)
    well = pack(b"[1.000000] all is well\n")
    for damaged in (well[:-4], well + b"something else", well + pack(LOG)[:20], well + b"?" + pack(LOG)[1:]):
        assert verdict(damaged).state == "degraded"


def test_compressed_data_after_plain_text_is_never_healthy():
    result = scan(b"[1.000000] all is well\n" + gzip.compress(LOG))
    assert (result.verdicts[0].state, "zcat -f" in result.notes[0]) == ("degraded", True)


def test_unpacking_has_limits(monkeypatch):
    monkeypatch.setattr(unpacking, "ANY_RATIO_UP_TO", PIECE)
    monkeypatch.setattr(unpacking, "MAX_XZ_MEMORY", 100_000)
    with pytest.raises(BadInput, match="times its size"):
        scan(bz2.compress(b"a" * (1 << 20)))
    with pytest.raises(BadInput, match="MiB to unpack"):
        scan(lzma.compress(LOG, preset=0))


def test_a_pipe_that_gives_a_byte_at_a_time():
    class Pipe(io.BytesIO):
        def read1(self, size):
            return super().read1(1)

    assert b"".join(unpack(Pipe(bz2.compress(LOG)))) == b"".join(unpack(Pipe(LOG.decode().encode("utf-16")))) == LOG


def tar():
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("dmesg"))
    return packed.getvalue()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"\xef\xbb\xbf\r\n \n", "empty"),
        (gzip.compress(b""), "empty"),
        (b"\x1f\x8b", "cut short"),
        (b"\x28\xb5\x2f\xfd" + LOG, "zstdcat"),
        (bz2.compress(LOG)[:-20], "cut short"),
        (lzma.compress(gzip.compress(LOG)), "twice"),
        (tar(), "tar archive"),
        (random.Random(0).randbytes(5000), "binary"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_log_is_refused(data, cause):
    with pytest.raises(BadInput, match=cause):
        scan(data)


def test_doubts_are_told():
    assert "is this a kernel log?" in scan("Dear support,\nmy job failed.\n").notes[0]
    assert "ignored: 1" in scan(f"Mar  9 09:00:07 n1 alice: {LOST}\n").notes[0]
    assert scan("[1.000000] all is well\n").notes == []


def test_the_table_leads_with_the_root_cause():
    log = f"[1.0] {BUG.format(1)}\n[2.0] {BUG.format(2)}\n[3.0] {LOST} \x1b]0;title\x07\n"
    done = nodevet("scan", "-", input=log)
    first, second, *_ = done.stdout.splitlines()
    assert (done.returncode, first.split()[0], "bus" in first, second.split()) == (
        1,
        "unhealthy",
        True,
        ["remedy", "reboot"],
    )
    assert "2x" in done.stdout.partition("Job errors")[2]
    assert "since" not in done.stdout and "\x1b" not in done.stdout


def test_a_contained_memory_error_is_not_listed_as_the_jobs():
    contained = "NVRM: Xid (PCI:0000:3b:00): 94, pid=7, name=python, Contained: SM (0x1). RST: No, D-RST: No"
    done = nodevet("scan", "-", input=f"[1.0] {BUG.format(1)}\n[2.0] {contained}\n")
    first, nodes, jobs = done.stdout.split("\n\n")
    assert done.returncode == 0 and "did nothing wrong" in first
    assert nodes.startswith("Errors of the node") and "xid-94" in nodes and "xid-31" not in nodes
    assert jobs.startswith("Job errors") and "xid-31" in jobs and "xid-94" not in jobs
    assert "only jobs had errors" in nodevet("scan", "-", input=f"[1.0] {BUG.format(1)}\n").stdout


def test_json_is_a_line_for_each_host_the_worst_first(tmp_path):
    (log := tmp_path / "log.gz").write_bytes(gzip.compress(syslog(("n1", BUG.format(1)), ("n2", LOST)).encode()))
    with log.open() as file:
        done = nodevet("scan", "-", "--json", stdin=file)
    assert done.stdout == nodevet("scan", log, "--json").stdout
    worst, other = map(json.loads, done.stdout.splitlines())
    assert (worst["schema"], worst["node"], worst["faults"][0]["since"]) == (1, "n2", "2026-03-09T09:01:00Z")
    assert (worst["checks"][0]["outcome"], worst["earlier"], other["job_errors"][0]["count"]) == ("fail", [], 1)


def test_a_fatal_line_that_cannot_be_placed():
    done = nodevet("scan", "-", input=f"the driver\x07 said {LOST}\x9b2J\n")
    assert (done.returncode, done.stdout.split()[0], "the driver" in done.stderr) == (2, "degraded", True)
    assert all(line.isprintable() for line in (done.stdout + done.stderr).split("\n"))


def test_a_paste_ends_at_the_first_ctrl_d():
    terminal, stdin = os.openpty()
    with open(terminal, "wb", buffering=0) as keyboard, open(stdin, "rb") as file:
        keyboard.write(LOG + b"\x04")
        assert b"".join(unpack(file)) == LOG


def test_a_healthy_log():
    done = nodevet("scan", "-", "--json", input=syslog(("n1", "all is well")))
    found = json.loads(done.stdout)
    assert (done.returncode, done.stderr, found["node"], found["state"]) == (0, "", "n1", "healthy")


@pytest.mark.parametrize(("name", "cause"), [("absent", "No such file"), (".", "directory"), ("/dev/null", "device")])
def test_an_unreadable_file(name, cause, tmp_path):
    done = nodevet("scan", name, cwd=tmp_path)
    assert (done.returncode, done.stdout, cause in done.stderr, done.stderr.count("\n")) == (2, "", True, 1)


@pytest.mark.parametrize("piece", [1, 300, PIECE])
def test_skimming_changes_no_verdict(piece, monkeypatch):
    log = "".join(f"n{n}: {line}\n" for n, case in enumerate(CASES) for line in case["log"].splitlines()).encode()

    def found():
        verdicts = logs.scan((log[at : at + piece] for at in range(0, len(log), piece)), RULES).verdicts
        return [(v.node, v.state, v.remedy, codes(v.faults), codes(v.job_errors)) for v in verdicts]

    skimmed = found()
    monkeypatch.setattr(logs.Skimmer, "_prefilter", lambda self: RULES.prefilter)
    assert skimmed == found()


@pytest.mark.parametrize("how", ["--rules", "--config"])
def test_a_sites_rules(how, tmp_path):
    (rules := tmp_path / "rules.toml").write_text('[xids.31]\nseverity = "critical"\nremedy = "reset_gpu"\n')
    (config := tmp_path / "nodevet.toml").write_text(f'[checks.log]\nkind = "kernel_log"\nrules = ["{rules}"]\n')
    done = nodevet("scan", "-", "--json", how, rules if how == "--rules" else config, input=BUG.format(1))
    assert (done.returncode, json.loads(done.stdout)["remedy"]) == (1, "reset_gpu")


@pytest.mark.parametrize(("severity", "status", "state"), [("critical", 1, "unhealthy"), ("ignore", 0, "healthy")])
def test_a_sites_codes(severity, status, state, tmp_path):
    (config := tmp_path / "nodevet.toml").write_text(f'[checks.kernel.codes]\nxid-31 = "{severity}"\n')
    done = nodevet("scan", "-", "--json", "--config", config, input=BUG.format(1))
    verdict = json.loads(done.stdout)
    assert (done.returncode, verdict["state"], verdict["job_errors"]) == (status, state, [])
