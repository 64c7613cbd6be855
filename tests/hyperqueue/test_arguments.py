import pytest
from agents import nodevet

from nodevet.schedulers.hyperqueue.arguments import HqCommands
from nodevet.schedulers.hyperqueue.requeues import RequeueCount


@pytest.mark.parametrize(
    ("given", "start", "stop"),
    [
        ("", "hq JSON worker start", "hq"),
        ("--cpus 4 --server-dir=/s", "hq JSON worker start --cpus 4 --server-dir=/s", "hq --server-dir /s"),
        ("worker start --output-mode json", "hq JSON worker start", "hq"),
        ("--server-dir /s worker start", "hq --server-dir /s JSON worker start", "hq --server-dir /s"),
        (
            "/bin/sh worker start --server-dir /s",
            "/bin/sh JSON worker start --server-dir /s",
            "/bin/sh --server-dir /s",
        ),
    ],
)
def test_forms(node, monkeypatch, given, start, stop):
    monkeypatch.setenv("PATH", str(node.folder))
    commands = HqCommands.parse(given.split())
    assert commands.start == start.replace("JSON", "--output-mode json").split()
    assert commands.stop == [*stop.split(), "worker", "stop"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("worker -- /no/hq worker start", "cannot find the program /no/hq"),
        ("worker -- hq server start", "expected the worker's options"),
        ("worker -- --output-mode=quiet", "leave out --output-mode"),
        ("worker --health-check /no/script", "was not found"),
        ("worker --every 0s", "--every must be at least"),
        ("worker --endpoint 127.0.0.1:1", "its own node"),
        ("worker --config /no/file.toml", "/no/file.toml"),
        ("worker --client-dir /no/folder -- sh worker start", "no readable access file for clients"),
        ("guard", "Missing argument"),
        ("guard --max-requeues many -- true", "not a valid integer"),
    ],
)
def test_bad_input(args, message):
    done = nodevet("hq", *args.split())
    assert (done.returncode, message in done.stderr, "Traceback" in done.stderr) == (2, True, False), done.stderr


def test_only_stops_under_a_running_task_and_other_wrappers_stops_count():
    requeues = RequeueCount()
    for _ in range(3):
        requeues.note_stop(["1"], ["1.0"])
    assert [requeues.count(task, 3) for task in ("1.0", "1.1", "2.0")] == [3, 0, 3]
    assert requeues.count("1.1", 5) == 2
