"""What of `nodevet.ray.guard` needs no Ray."""

import asyncio
import contextlib
import inspect
import subprocess
import sys
import threading
import time
import types
from pathlib import Path

import pytest
from agents import Switch
from nvrx_caller import gpu_findings

import nodevet
from nodevet.api.endpoint import Endpoint
from nodevet.api.job_gpus import JobGpus
from nodevet.jobs.gate_factory import make_gate
from nodevet.jobs.job import Job
from nodevet.jobs.supervisor import private_socket
from nodevet.ray import guard
from nodevet.schedulers.ray.failure import PatientConnection
from nodevet.schedulers.ray.rounds import SharedRounds
from nodevet.schedulers.ray.task_server import TaskServer


def test_it_needs_only_the_standard_library():
    code = "import sys, nodevet.ray; assert not {'ray', 'asyncio'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-S", "-c", code], cwd=Path(nodevet.__file__).parents[1], check=True)


@pytest.mark.parametrize("decorator", [guard, guard(), guard(max_requeues=1)])
def test_a_function_keeps_its_kind_its_signature_and_its_exception(decorator):
    @decorator
    def function(a, *, b=2):
        return a / b

    @decorator
    def generator():
        yield 1 / (yield "first")

    @decorator
    async def coroutine(a):
        return 1 / a

    @decorator
    async def async_generator():
        yield 1 / (yield "first")

    async def send(value):
        items = async_generator()
        return [await anext(items), await items.asend(value), *[item async for item in items]]

    assert (function.__name__, str(inspect.signature(function)), function(1)) == ("function", "(a, *, b=2)", 0.5)
    assert inspect.isgeneratorfunction(generator)
    assert inspect.iscoroutinefunction(coroutine)
    assert inspect.isasyncgenfunction(async_generator)
    assert [next(items := generator()), items.send(2)] == asyncio.run(send(2)) == ["first", 0.5]
    next(items := generator())
    for fail in (
        lambda: function(1, b=0),
        lambda: items.send(0),
        lambda: asyncio.run(coroutine(0)),
        lambda: asyncio.run(send(0)),
    ):
        with pytest.raises(ZeroDivisionError):
            fail()


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: guard(types.SimpleNamespace(remote=None, options=None)), "write @ray.remote above @guard"),
        (lambda: guard(dict), "on the methods of dict"),
        (lambda: guard(staticmethod(print)), "write @staticmethod above"),
        (lambda: guard(3), "its one option is max_requeues"),
        (lambda: guard(max_requeues=-1), "0 or more"),
    ],
)
def test_a_mistake_is_named(mistake, words):
    with pytest.raises((TypeError, ValueError), match=words):
        mistake()


def blame_together(gate, tasks):
    async def ask():
        rounds = SharedRounds(gate)
        return await asyncio.gather(*map(rounds.blame, tasks))

    return [blame.node_at_fault for blame in asyncio.run(ask())]


@pytest.mark.parametrize("broken", [False, True])
def test_tasks_that_fail_together_share_a_round(tmp_path, broken):
    health = Switch(tmp_path, "health")
    health.does(f"exit {int(broken)}")
    gate = make_gate(None, Endpoint.parse(f"{tmp_path}/no.sock"), [str(health.script)], 60, cache=600)
    assert (blame_together(gate, [Job() for _ in range(50)]), health.runs) == ([broken] * 50, 1)


def test_a_shared_round_blames_the_node_only_for_the_tasks_that_its_fault_hit(agent):
    gpus = agent.switch()
    gpus.finds(*gpu_findings("pass", "pass"))
    gate = make_gate(None, Endpoint.parse(str(agent.start().socket)), [], 60)
    early = [Job(gpus=JobGpus([name])) for name in "0101"]
    gpus.finds(*gpu_findings("fail", "pass"))
    assert blame_together(gate, early) == [True, False, True, False]
    gpus.finds(*gpu_findings("pass", "pass"))
    agent.client.clear(all=True)
    assert blame_together(gate, [Job(), early[0], Job(), early[1]]) == [False, True, False, False]


@pytest.mark.parametrize(("mode", "status", "drains"), [("enforce", 75, 1), ("observe", 0, 0)])
def test_observe_mode_names_the_fault_but_moves_no_task_and_drains_no_worker(agent, mode, status, drains):
    probe, reasons = agent.switch(), []
    agent.options["mode"] = mode
    gate = make_gate(None, Endpoint.parse(str(agent.start().socket)), [], 60)
    worker = types.SimpleNamespace(drain=lambda reason, *_, **__: reasons.append(reason))

    async def report_failure():
        with private_socket("ray") as (path, listener):
            async with TaskServer(worker, gate, Job(), None, 60).serving(listener):
                with contextlib.closing(PatientConnection(str(path), threading.Event())) as supervisor:
                    return await asyncio.to_thread(supervisor.ask, ["blame", f"since={time.time()}"])

    probe.fail("the fan has stopped")
    reply = asyncio.run(report_failure())
    assert (reply.status, len(reasons)) == (status, drains)
    assert reply.sentence.startswith("the node is at fault: probe: the fan has stopped")
