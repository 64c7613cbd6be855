"""Whose fault a job's failure was, by its output. The cases in output_cases.txt are composed and model-labelled."""

import bz2
import gzip
import io
import lzma
import re
import subprocess
import tracemalloc
from pathlib import Path

import pytest

from nodevet.checks.kernel.unpack import PIECE
from nodevet.errors import BadInput
from nodevet.jobs.output import blame_output

CASES = Path(__file__).with_name("output_cases.txt").read_text().split("\n=== ")[1:]
ECC = b"RuntimeError: CUDA error: uncorrectable ECC error encountered\n"
LOG = b"0: step 1 loss 2.0\n1: [rank9]: " + ECC + b"srun: error: gpu2: task 1: Exited with exit code 1\n"
FORMS = {
    "plain": lambda log: log,
    "crlf": lambda log: b"\xef\xbb\xbf" + log.replace(b"\n", b"\r\n"),
    "colours": lambda log: re.sub(rb"(\w+) ", b"\x1b[1;31m\\1\x1b[0m ", log),
    "pasted": lambda log: log.replace(b" ", b"\xc2\xa0"),
    "no last line feed": lambda log: log.rstrip(),
}


def blame(log, hosts=()):
    return blame_output(io.BytesIO(log), hosts)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.split()[0])
def test_a_case_is_judged_alike_in_every_form(case):
    heading, *lines = case.splitlines()
    label, _, suspects = heading.partition("?")
    _, culprit, *nodes = label.split()
    proofs = [(number, line[2:].strip()) for number, line in enumerate(lines, 1) if line.startswith(">>")]
    log = "".join(f"{line.removeprefix('>>')}\n" for line in lines).encode()
    for name, form in FORMS.items():
        answer = blame(form(log))
        assert (answer.culprit, list(answer.nodes)) == (culprit, nodes), (name, answer.sentence)
        assert answer.node == "".join(nodes[:1])
        assert set(suspects.split()) <= set(answer.suspects), name
        assert proofs in ([], [(answer.line_number, answer.line)]), name


def test_the_answer_has_a_sentence_a_rank_and_no_fault():
    answer = blame(LOG)
    assert answer.sentence == "gpu2 is at fault: a GPU had an uncorrectable memory error"
    assert (answer.rank, answer.line_number, answer.faults) == (9, 2, ())
    assert blame(b"").sentence == "cannot tell whose fault it was: no line shows a failure"


@pytest.mark.parametrize(
    ("log", "hosts", "nodes"),
    [
        (LOG, ["gpu1", "GPU2.example"], ("GPU2.example",)),
        (LOG, ["gpu1", "gpu3"], ()),
        (b"srun: error: Node failure on login1\n", ["gpu1"], ()),
        (b"birch: " + ECC, ["alder", "birch"], ("birch",)),
        (b"[rank3]: " + ECC, ["gpu1"], ("gpu1",)),
        (b"[rank3]: " + ECC, ["gpu1", "gpu2"], ()),
    ],
)
def test_only_the_allocation_is_named(log, hosts, nodes):
    answer = blame(log, hosts)
    assert answer.nodes == nodes
    assert set(answer.suspects) <= set(hosts)


@pytest.mark.parametrize(
    "pack", [gzip.compress, bz2.compress, lzma.compress, lambda log: log.decode().encode("utf-16")]
)
def test_packed_output_is_read_from_a_file_and_a_pipe(pack, tmp_path):
    (path := tmp_path / "out").write_bytes(pack(LOG))
    assert blame_output(path).nodes == ("gpu2",)
    with subprocess.Popen(["cat", path], stdout=subprocess.PIPE, bufsize=0) as cat:
        assert blame_output(cat.stdout).nodes == ("gpu2",)


def test_a_stream_is_read_from_its_position_and_left_open():
    stream = io.BytesIO((earlier := b"srun: error: Node failure on gpu7\n") + LOG)
    stream.seek(len(earlier))
    answer = blame_output(stream)
    assert (answer.nodes, answer.line_number, stream.closed) == (("gpu2",), 2, False)


def test_what_comes_before_damage_is_judged():
    answer = blame(gzip.compress(LOG)[:-4])
    assert answer.nodes == ("gpu2",)
    assert "cut short" in answer.reason


def test_unreadable_input_is_refused(tmp_path):
    (zstd := tmp_path / "out.zst").write_bytes(b"\x28\xb5\x2f\xfd....")
    for path, why in [(tmp_path / "none", "No such file"), (tmp_path, "directory"), (zstd, "nodevet blame --log -")]:
        with pytest.raises(BadInput, match=why):
            blame_output(path)


def test_noise_is_no_obstacle_and_does_not_reach_the_answer():
    noisy = ECC.replace(b"encountered", b"\xff\x1b]0;title\x07 \x08encountered")
    answer = blame(b"\0" * 100_000 + LOG.replace(ECC, b"10%|#\r20%|##\r" + noisy))
    assert (answer.nodes, answer.line_number) == (("gpu2",), 2)
    assert answer.line.isprintable()


@pytest.mark.parametrize("shift", range(0, 80, 16))
def test_a_message_is_found_across_pieces_and_in_a_very_long_line(shift):
    assert blame(b"\n" * (PIECE - shift) + LOG).line_number == PIECE - shift + 2
    answer = blame(b"\n" + b"x" * (2 * PIECE - shift) + b" " + ECC, ["gpu1"])
    assert (answer.nodes, answer.line_number) == (("gpu1",), 2)
    assert "ECC" in answer.line


def storm(ranks):
    line = b"%d: [rank%d]: RuntimeError: NCCL error: remote process exited or there was a network error\n"
    return b"".join(line % (rank // 8, rank) for rank in range(ranks))


@pytest.mark.parametrize(("cause", "culprit"), [(LOG, "node"), (b"[rank77777]: KeyError: 'x'\n", "job")])
def test_a_storm_of_victims_hides_no_cause(cause, culprit):
    answer = blame(storm(5000) + cause + storm(5000))
    assert answer.culprit == culprit
    assert answer.line_number in (5001, 5002)


PORT = b"gpu%d:1:2 [0] net_ib.cc:93 NCCL WARN NET/IB : Got async event : port error\n"
STALE = b"n%d: OSError: [Errno 116] Stale file handle: '/scratch%d/x'\n"
REPORT = b"  host      : gpu%d\n  rank      : %d (local_rank: 0)\n  exitcode  : 1\n  error_file: x\n  traceback : x\n"


@pytest.mark.parametrize(
    ("repeated", "last", "culprit", "nodes"),
    [
        (b"n1: " + ECC, b"n2: " + ECC, "node", ("n1", "n2")),
        (PORT % 1, PORT % 11, "shared", ()),
        (PORT % 1, b"step 1\nstep 2\n" + PORT % 1, "node", ("gpu1",)),
        (STALE % (1, 1) + STALE % (2, 2), STALE % (1, 2), "shared", ()),
        (REPORT % (1, 0) + REPORT % (2, 8), REPORT % (1, 0) + b"  " + ECC, "node", ("gpu1",)),
        (REPORT % (1, 0), REPORT % (1, 8) + b"[rank8]: " + ECC, "node", ("gpu1",)),
    ],
    ids=["second GPU", "second port", "again after steps", "second mount", "in a known report", "new rank"],
)
def test_repeated_lines_hide_nothing_new(repeated, last, culprit, nodes):
    answer = blame(repeated * (PIECE // len(repeated) + 20) + last)
    assert (answer.culprit, answer.nodes) == (culprit, nodes)


@pytest.mark.parametrize("make", [storm, lambda size: b"\n" + b"x" * 100 * size], ids=["storm", "one line"])
def test_memory_does_not_grow_with_the_output(make):
    def peak(log):
        tracemalloc.start()
        try:
            blame(log)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(make(40_000)) < 1.2 * peak(make(4000))
