"""The NVRx service, by its wire contract. tests/peers has the real clients."""

import asyncio
import json

import grpc
import pytest
from nvrx_caller import ask_nvrx, gpu_findings

from nodevet.agent import settings
from nodevet.agent.core import Agent
from nodevet.agent.server import nvrx
from nodevet.api import nvhcd_pb2 as pb


def ask(agent, *args):
    with grpc.insecure_channel(f"unix://{agent.socket}") as channel:
        call = channel.unary_unary("/nvhcd.HealthCheckService/RunHealthCheck")
        return pb.HealthCheckResponse.FromString(call(pb.HealthCheckRequest(args=args).SerializeToString()))


def test_each_call_runs_the_groups_that_it_names_and_never_deep(agent):
    switches = {name: agent.switch(name, groups=[name]) for name in ("host", "gpu", "logs", "deep")}
    agent.start()
    for args, ran in [
        ("--no-slurm", "host gpu logs"),
        ("--no-slurm --group prolog epilog logs gpu", "host gpu logs"),
        ("--group gpu deep nonsense --other logs", "gpu"),
        ("--group=gpu,logs", "gpu logs"),
        ("--group deep ;reboot", "host gpu logs"),
    ]:
        before = {name: switch.runs for name, switch in switches.items()}
        assert ask(agent, *args.split()).success
        assert " ".join(name for name, switch in switches.items() if switch.runs > before[name]) == ran


def test_the_reply_agrees_with_itself_and_stays_small(agent):
    switches = [agent.switch(f"check-{n}") for n in range(12)]
    agent.switch("mild", severity="warning").fail()
    reply = ask(agent.start())
    output = json.loads(reply.output)
    assert (reply.success, reply.exit_code, output["fail_count"], output["failed_checks"]) == (True, 0, 0, [])
    assert output["warnings"] == ["mild"]
    for switch in switches:
        switch.fail("x" * 5000)
    reply = ask(agent)
    output = json.loads(reply.output)
    assert not reply.success and reply.exit_code and output["fail_count"] == len(output["failed_checks"]) > 0
    assert reply.ByteSize() < 4096


def test_a_pending_node_fails(agent, machine):
    machine.reboot(uptime=10)
    agent.options |= {"root": machine.root, "boot_grace": "5m"}
    agent.switch().fail()
    reply = ask(agent.start(settled=False))
    assert not reply.success and json.loads(reply.output)["failed_checks"] == ["pending"]


@pytest.mark.parametrize(
    ("options", "success"), [({}, False), ({"mode": "observe"}, True), ({"severity": "warning"}, True)]
)
def test_a_check_that_outlasts_the_deadline_still_gets_an_answer(agent, monkeypatch, options, success):
    assert nvrx.DEADLINE < 45
    monkeypatch.setattr(nvrx, "DEADLINE", 0.3)
    switch = agent.switch(timeout="5m", **options)

    async def call():
        core = Agent(settings.load(agent.write()))
        await core.pool.run(["probe"])
        switch.does("sleep 300")
        try:
            return await nvrx.NvrxService(core).RunHealthCheck(pb.HealthCheckRequest())
        finally:
            await core.stop()

    assert asyncio.run(call()).success == success


@pytest.mark.parametrize(
    ("env", "success"),
    [
        ({}, False),
        ({"NVIDIA_VISIBLE_DEVICES": "GPU-0"}, True),
        ({"NVIDIA_VISIBLE_DEVICES": "GPU-0,GPU-1"}, False),
        ({"NVIDIA_VISIBLE_DEVICES": "GPU-1", "CUDA_VISIBLE_DEVICES": "0"}, False),
        ({"ROCR_VISIBLE_DEVICES": "0"}, True),
    ],
)
def test_only_the_callers_own_gpus_count(agent, env, success):
    agent.switch().finds(*gpu_findings("pass", "fail"))
    assert ask_nvrx(agent.start().socket, env).success == success
