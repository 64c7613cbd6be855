"""`blame --log`, and which options go together."""

import json

import pytest
from agents import nodevet

LOST = "step 1\n\x1b[2Jsrun: error: Node failure on gpu017\n"


def test_a_log_names_the_node_and_the_line(tmp_path):
    (file := tmp_path / "out").write_text(LOST)
    done = nodevet("blame", "--log", file)
    sentence, proof = done.stdout.splitlines()
    assert (done.returncode, proof) == (75, "line 2: srun: error: Node failure on gpu017")
    assert sentence.startswith("gpu017 is at fault: ")
    answer = json.loads(nodevet("blame", "--log", "-", "--json", input=LOST).stdout)
    assert (answer["culprit"], answer["nodes"], answer["suspects"], answer["faults"]) == ("node", ["gpu017"], [], [])


def test_a_log_that_shows_nothing_is_0():
    done = nodevet("blame", "--log", "-", input="")
    assert (done.returncode, done.stdout.partition(":")[0]) == (0, "cannot tell whose fault it was")


@pytest.mark.parametrize(
    ("words", "error"),
    [
        ("", "give one of --job, --log and --since"),
        ("--job 7 --log x", "give one of"),
        ("--log x --until 1h", "--until does not go with --log"),
        ("--job 7 --gpus 0", "--gpus does not go with --job"),
        ("--since 1h --run 2", "--run does not go with --since"),
        ("--job 7,8", "is not a job's id"),
        ("--log /absent", "/absent"),
        ("--log /", "directory"),
    ],
)
def test_bad_usage(words, error):
    done = nodevet("blame", *words.split())
    assert (done.returncode, error in done.stderr, "Traceback" in done.stderr) == (2, True, False), done.stderr
