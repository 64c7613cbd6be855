"""Holds on a good node, each taken just as jobs start there."""

import contextlib
import signal
import time

from agents import toml

from campaign.waiting import in_background, wait


@contextlib.contextmanager
def in_maintenance(rig, *, await_jobs):
    client = rig.node.client
    rig.note("maintenance-asked")
    client.maintenance(rig.time_in(1), reason="the campaign")
    rig.note("maintenance-began")
    if await_jobs:
        wait(lambda: (jobs := client.verdict().jobs) and jobs.state == "idle", "the agent to count no job")
        rig.note("maintenance-idle")
    yield
    rig.note("maintenance-ends")
    client.maintenance(None)


@contextlib.contextmanager
def _slow_test(rig):
    """A test goes on until the block ends. Yields a function that waits for one to begin."""
    (testing := rig.folder / "testing").unlink(missing_ok=True)
    (slow := rig.folder / "slow-test").touch()
    yield lambda: wait(testing.exists, "a test to begin")
    slow.unlink()


def _send_jobs(rig, dice):
    """One that the hold must wait for, and one that races it."""
    jobs = rig.site.jobs
    first = jobs.submit_to(rig, seconds=dice.uniform(5, 7))
    wait(lambda: jobs.state(first) != "PENDING", "a job to be placed")
    jobs.submit_to(rig)
    time.sleep(dice.uniform(0, 1))


def _ask_for_test(rig, dice):
    _send_jobs(rig, dice)
    rig.note("test-asked")
    return in_background(rig.node.client.test)


def maintenance_window(rig, dice):
    _send_jobs(rig, dice)
    with in_maintenance(rig, await_jobs=True):
        time.sleep(dice.uniform(1, 2))


def operator_test(rig, dice):
    with _slow_test(rig) as await_test:
        report = _ask_for_test(rig, dice)
        await_test()
        time.sleep(dice.uniform(0.5, 2))
    wait(report.done, "the test to end")
    assert report.result().passed, report.result()


def killed_test(rig, dice):
    """The agent dies under its test, and the next one must end the hold."""
    with _slow_test(rig) as await_test:
        _ask_for_test(rig, dice)
        await_test()
        rig.restart(signal.SIGKILL)


def idle_test(rig, dice):
    """A reservation empties the node, so that the agent tests it. Then a job of that reservation comes."""
    cluster, name = rig.site.cluster, f"reservationname={rig.name}"
    terms = f"nodes={rig.name}", "users=root", "starttime=now", "duration=60", "flags=ignore_jobs"
    cluster.run("scontrol", "create", "reservation", name, *terms)
    with _slow_test(rig) as await_test:
        rig.node.push(toml({"tests": {"every": "2s"}}))
        rig.node.reload()
        await_test()
        job = rig.site.jobs.submit(f"--reservation={rig.name}", "--time=10")
        wait(lambda: not rig.site.jobs.state(job), "the job that ends the test")
        rig.node.push(None)
        rig.node.reload()
    wait(lambda: not rig.node.verdict().holds, "the last test to end")
    wait(lambda: not cluster.attempt("scontrol", "delete", name).returncode, "the reservation to end")


ALL = [maintenance_window, operator_test, killed_test, idle_test]
