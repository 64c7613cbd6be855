"""Taking, keeping and losing a hold on a node with no scheduler."""

import asyncio
import contextlib
import os
import signal
from functools import partial
from types import SimpleNamespace

import pytest
from agents import patched, until
from gpu.standin import StandIn
from guards import Commands, own_process_table
from nvrx_caller import ask_nvrx

from nodevet.agent import admitted, holds, job_counter, settings
from nodevet.agent.core import Agent
from nodevet.agent.handle import AgentHandle
from nodevet.agent.holds import HoldLost
from nodevet.agent.server import serving
from nodevet.api.gate import ask_first
from nodevet.jobs.gate import Gate
from nodevet.jobs.job import Job
from nodevet.model import HoldKind, JobCount
from nodevet.schedulers.hyperqueue import tasks as hq_tasks
from nodevet.schedulers.hyperqueue.requeues import RequeueCount
from nodevet.schedulers.ray import presence
from nodevet.schedulers.ray.presence import counting_as_job

FIRST, SECOND = "gpu:0000:3b:00", "gpu:0000:5e:00"
# Starts the agent's own command with a shorter wait for a dead agent's programs.
BRIEF = patched("from nodevet.agent import holds; holds.ORPHAN_GRACE = 0.2")


@pytest.fixture
def commands(agent, tmp_path):
    own_process_table(agent)
    with Commands(tmp_path) as commands:
        yield commands


@pytest.fixture
def burn(agent):
    """A deep check that runs until its flag is removed."""
    switch = agent.switch("burn", groups=["deep"], timeout="5m")
    switch.flag = agent.folder / "burning"
    switch.does(f"touch {switch.flag}; while [ -e {switch.flag} ]; do sleep 0.05; done")
    return switch


def start_test(commands, agent):
    return commands.start("gate", "--endpoint", agent.socket, "--group", "deep")


def test_a_test_waits_for_the_job_keeps_new_ones_out_and_outlasts_a_crash(agent, commands, burn):
    probe = agent.switch()
    job = commands.job(agent.start())
    start_test(commands, agent)
    until(lambda: (jobs := agent.verdict().jobs) and jobs.count == 1, "the job to be counted")
    assert "which waits for the jobs to end: asked for\n1 job still runs" in agent.cli("status").stdout
    refused = agent.cli("run", "--", "true")
    assert (refused.returncode, burn.runs) == (75, 0) and "held for a test until" in refused.stderr
    job.end()
    assert job.status() == 0
    until(burn.flag.exists, "the test to begin")
    probe.fail()
    assert agent.client.run().state == "unhealthy"
    probe.mend()
    assert agent.client.run().state == "pending"

    agent.stop(signal.SIGKILL)
    assert "held for a test until" in agent.cli("run", "--", "true").stderr
    agent.start(prefix=BRIEF).becomes("healthy")
    told = [event.message for event in agent.events("hold", "hold-end")]
    assert told == ["the node is held for a test: asked for", "the hold for a test is over: the agent was restarted"]


def test_a_test_runs_in_maintenance_once_the_gpus_are_free(agent, commands, burn, tmp_path):
    nvml = StandIn(tmp_path / "nvml", count=2)
    agent.env |= nvml.env
    agent.check("gpu", "gpu")
    agent.start().cli("maintenance", "--for", "1h")
    nvml.set(1, processes=1, pids=[4242])  # the check is paused, and doesn't see it
    test = commands.start("test", "--endpoint", agent.socket)
    test.says(f"{nvml.subject(1)} is in use by process 4242")
    assert burn.runs == 0
    nvml.set(1, processes=0)
    until(burn.flag.exists, "the test to begin")
    until(lambda: agent.verdict().jobs.reason == "a test is under way", "maintenance to wait for the test")
    burn.flag.unlink()
    until(lambda: agent.verdict().jobs.state == "idle", "the node to be idle")
    assert [hold.kind for hold in agent.verdict().holds] == ["maintenance"]


class Running:
    """An agent in this process, with its socket."""

    def __init__(self, core, socket):
        self.core, self.socket = core, str(socket)
        self.waits, self.steps = [], []

    def ask(self, *words):
        return asyncio.to_thread(lambda: ask_first([self.socket], [*words], 30).status)

    async def until(self, condition):
        while not condition():
            await asyncio.sleep(0.01)

    def hold(self, **options):
        """A task that holds the node until it is cancelled, and takes a moment to end. It gives why it lost it."""

        async def work():
            try:
                async with self.core.holds.take(HoldKind.TEST, "root", "", on_wait=self.waits.append, **options):
                    self.steps.append("began")
                    try:
                        await asyncio.Event().wait()
                    finally:
                        await asyncio.sleep(0.05)
                        self.steps.append("ended")
            except HoldLost as lost:
                return lost.reason

        self.steps.clear()
        return asyncio.create_task(work())

    async def held(self, **options):
        task = self.hold(**options)
        await self.until(lambda: self.steps or task.done())
        assert not task.done(), task.result()
        return task


@pytest.fixture
def inside(agent, commands, monkeypatch):
    """Runs a coroutine function on a `Running` agent."""
    monkeypatch.setattr(admitted, "SETTLE", 0)
    monkeypatch.setattr(job_counter, "FIRST_PAUSE", 0.05)
    monkeypatch.setattr(job_counter, "WATCH_PAUSE", 0.05)
    monkeypatch.setattr(job_counter, "SPREAD", (0, 0))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)

    async def main(scenario):
        core = Agent(settings.load(agent.write()))
        try:
            await core.prepare()
            async with asyncio.timeout(60), serving(core):
                await scenario(Running(core, agent.socket))
        finally:
            await core.stop()

    return lambda scenario: asyncio.run(main(scenario))


def test_it_gives_way_to_work_before_the_answer_and_not_to_a_question(inside):
    async def scenario(node):
        handle, gate = AgentHandle(node.core, "test"), Gate([node.socket])
        task = await node.held(gives_way=True)
        assert node.core.ledger.verdict.state == "healthy"
        assert not await asyncio.to_thread(partial(gate.find_obstacle, Job(), starts=False))
        assert await node.ask("gate", "fresh", "within=30") == 0  # Slurm's health check
        assert node.steps == ["began"]

        async def nvrx():
            return (await asyncio.to_thread(ask_nvrx, node.socket, os.environ)).success

        async def passes(*words):
            return await node.ask("gate", *words) == 0

        for work in passes, partial(passes, "job=7", "fresh", "within=30"), nvrx, partial(handle.admit_work, [FIRST]):
            task = await node.held(gives_way=True) if task.done() else task
            assert await work()
            assert node.steps == ["began", "ended"] and not node.core.ledger.verdict.holds
            assert await task == "a job has come"
            assert await node.ask("ended", "job=7") == 0

    inside(scenario)


def test_with_only_the_hooks_it_waits_from_the_prolog_to_the_epilog(inside):
    async def scenario(node):
        for epilog in ("ended", "job=7"), ("nojobs",):
            assert await node.ask("gate", "job=7") == 0
            assert "Slurm's, such as 7" in await node.hold(gives_way=True)
            node.waits.clear()
            task = node.hold()
            await node.until(lambda: node.waits)
            assert (await node.ask("gate", "job"), await node.ask("gate", "job=8"), node.steps) == (0, 1, [])
            assert await node.ask(*epilog) == 0
            await node.until(lambda: node.steps)
            task.cancel()
            await asyncio.wait([task])

    inside(scenario)


def test_a_worker_in_a_job_or_a_pod_goes_on_while_the_hold_waits_for_that(inside, monkeypatch):
    async def scenario(node):
        scheduler, gate = Counting(), Gate([node.socket])
        node.core.settings.schedulers["counting"] = None
        node.core.holds.schedulers.append(scheduler)
        task = node.hold()
        await node.until(lambda: node.waits)
        watch = partial(asyncio.to_thread, gate.find_obstacle, Job("1.0"), starts=False)
        assert await watch()
        for variable in "SLURM_JOB_ID", "KUBERNETES_SERVICE_HOST":
            with monkeypatch.context() as inside_job:
                inside_job.setenv(variable, "7")
                assert not await watch() and not await asyncio.to_thread(gate.find_obstacle, Job("1.0"))
        scheduler.jobs = JobCount.of(0, "jobs", kept_out=True)
        with node.core.holds.admitted.running_worker(None):  # one that the scheduler doesn't know
            await node.until(lambda: "Ray workers" in node.waits[-1])
        await node.until(lambda: node.steps)
        task.cancel()
        await asyncio.wait([task])

    inside(scenario)


def test_it_gives_way_to_a_ray_worker_and_does_not_begin_beside_one(inside, monkeypatch):
    async def scenario(node):
        task = await node.held(gives_way=True)
        async with counting_as_job(Gate([node.socket]), Job()):
            assert node.steps == ["began", "ended"] and await task
            await node.until(lambda: node.core.holds.admitted.count_workers(()))
            assert "Ray workers" in await node.hold(gives_way=True)
            task = node.hold()
            await node.until(lambda: node.waits)
            assert "1 job still runs" in node.waits[0] and not node.steps
        await node.until(lambda: node.steps)
        gate, asked = Gate([node.socket]), []
        monkeypatch.setattr(presence, "ASK_EVERY", 0.01)
        monkeypatch.setattr(gate, "find_obstacle", lambda job, ask=gate.find_obstacle: asked.append(job) or ask(job))
        ending = asyncio.create_task(node.until(lambda: asked[1:]))
        ending.add_done_callback(lambda _: task.cancel())
        async with counting_as_job(gate, Job()):  # as if the test had begun just after the supervisor asked
            assert node.steps == ["began", "ended"] and node.core.ledger.verdict.state == "healthy"

    inside(scenario)


def test_a_hold_ends_no_task_of_hyperqueue_whatever_its_grace(inside, monkeypatch):
    async def scenario(node):
        worker, gate, asked = SimpleNamespace(wait_for_id=partial(asyncio.sleep, 0)), Gate([node.socket]), []
        running = Job("1.0")
        tasks, ask = hq_tasks.WorkerTasks(worker, gate, RequeueCount(), grace=0), gate.find_obstacle
        assert (await tasks.admit(running, 0)).status == 0
        hold = await node.held()
        monkeypatch.setattr(gate, "find_obstacle", lambda job: asked.append(job) or ask(job))
        waiting = asyncio.create_task(tasks.admit(Job("1.1"), 0))
        await node.until(lambda: asked[2:] or waiting.done())
        assert not tasks.stop_reason
        tasks.remove(running)
        assert "held for a test" in (await waiting).sentence
        hold.cancel()
        await asyncio.wait([hold])

    monkeypatch.setattr(hq_tasks, "ASK_EVERY", 0.01)
    inside(scenario)


class Counting:
    """A scheduler that can only take the whole node out."""

    jobs = JobCount.unknown("jobs", "the controller does not answer")

    async def count_jobs(self, *, changed):
        return self.jobs


def test_only_a_count_that_can_be_believed_is_idle(inside):
    async def scenario(node):
        scheduler, core = Counting(), node.core
        core.settings.schedulers["counting"] = None
        core.holds.schedulers.append(scheduler)
        assert "the controller does not answer" in await node.hold(gives_way=True)
        task = node.hold(subjects=[FIRST])
        await node.until(lambda: node.waits)
        scheduler.jobs = JobCount.of(0, "jobs", kept_out=False)
        await node.until(lambda: node.waits[1:])
        assert "does not answer" in node.waits[0] and "does not keep new jobs out" in node.waits[1]
        assert (await node.ask("gate", f"gpus={SECOND}"), await node.ask("gate", "job=7"), node.steps) == (1, 0, [])

        await core.withdraw()  # now it keeps nobody out, and gives way
        await node.until(lambda: node.steps)
        assert await node.ask("gate", "status") == 0
        scheduler.jobs = JobCount.of(1, "jobs", kept_out=False)
        assert await task == "a job has come"

    inside(scenario)


def test_a_job_that_has_just_passed_the_gate_gets_time_to_show(inside, monkeypatch):
    async def scenario(node):
        monkeypatch.setattr(admitted, "SETTLE", 3600)
        assert await node.ask("gate", f"gpus={SECOND}") == 0
        assert await node.hold(gives_way=True) == "a job has just been let in"
        task = await node.held(subjects=[FIRST])
        assert (await node.ask("gate", f"gpus={SECOND}"), await node.ask("gate", f"gpus={FIRST}")) == (0, 1)
        assert not await AgentHandle(node.core, "test").admit_work([FIRST])
        second = node.hold()
        await node.until(lambda: node.waits)
        task.cancel()
        await node.until(lambda: node.waits[1:])
        assert node.waits == ["a test holds the node", "a job has just been let in"]
        second.cancel()
        await asyncio.wait([second])
        assert not node.core.ledger.verdict.holds

    inside(scenario)


def test_a_hold_is_renewed_with_no_history_and_an_error_lifts_it(inside, monkeypatch):
    async def scenario(node):
        ledger, lease_end = node.core.ledger, holds._lease_end
        ends = (lease_end().replace(year=year) for year in range(2800, 9999, 4))
        monkeypatch.setattr(holds, "LEASE", 0.1)
        monkeypatch.setattr(holds, "_lease_end", lambda: next(ends))
        with contextlib.suppress(TimeoutError):
            async with node.core.holds.take(HoldKind.TEST, "root", ""):
                first, events = ledger.verdict.holds[0].until, ledger.journal.last_id
                await node.until(lambda: ledger.verdict.holds[0].until > first)
                assert ledger.journal.last_id == events
                raise TimeoutError  # the body's own, which is no lost hold
        assert not ledger.verdict.holds

    inside(scenario)
