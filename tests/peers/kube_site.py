"""An agent with `[kubernetes]` and eight stand-in GPUs, on the real cluster's node."""

import signal

from agents import patched, until
from gpu.standin import StandIn

UNHEALTHY, PENDING = "nodevet.io/unhealthy", "nodevet.io/pending"
# Code for the agent, with which SIGUSR1 holds the GPU that the file `subject`, beside its configuration, names.
HOLDING = """
import asyncio, pathlib, signal, sys
from nodevet.agent.core import Agent
from nodevet.model import HoldKind

async def hold(agent):
    subject = pathlib.Path(sys.argv[-1]).with_name("subject").read_text()
    async with agent.holds.take(HoldKind.TEST, "root", "", subjects=[subject]):
        await asyncio.Event().wait()

async def start(agent, start=Agent.start, tasks=[]):
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGUSR1, lambda: tasks.append(asyncio.create_task(hold(agent))))
    await start(agent)

Agent.start = start
"""


class Site:
    def __init__(self, kube, agent, machine):
        self.kube, self.agent, self.machine = kube, agent, machine
        self.probe = agent.switch("probe")
        self.options = agent.tables["kubernetes"] = {}
        agent.options |= {"node": kube.node_name, "root": machine.root}
        agent.env |= kube.agent_env

    def with_gpus(self, **options):
        self.nvml = StandIn(self.agent.folder / "nvml")
        self.agent.env |= self.nvml.env
        self.agent.check("gpu", "gpu", **options)
        return self.nvml

    def start(self, *, patch="", **options):
        self.options |= options
        self.agent.start(prefix=[*self.kube.prefix, *(patched(patch) if patch else ())], settled=False)

    def hold(self, subject):
        (self.agent.folder / "subject").write_text(subject)
        self.agent.process.send_signal(signal.SIGUSR1)

    def breaks(self):
        self.probe.fail("the fan has stopped")
        self.agent.client.run()

    def mends(self):
        self.probe.mend()
        self.agent.client.run()

    def shows(self, status):
        return until(lambda: (c := self.kube.condition("NodevetHealthy")) and c["status"] == status and c, status)

    def tainted(self, taints):
        until(lambda: self.kube.taints() == taints, f"the taints {taints}", 90)  # a back-off lasts up to 30 s

    def annotations(self):
        return self.kube.node()["metadata"].get("annotations", {})

    def set_mode(self, mode):
        self.agent.options["mode"] = mode
        self.agent.reload()

    def labels(self):
        return self.kube.node()["metadata"]["labels"]

    def label(self, labels):
        self.kube.patch("node", self.kube.node_name, {"metadata": {"labels": labels}})

    def add_taint(self, key, **more):
        """As a careful controller does it."""
        while True:
            node = self.kube.node()
            taints = [*node["spec"].get("taints", ()), {"key": key, "effect": "NoSchedule", **more}]
            patch = {"metadata": {"resourceVersion": node["metadata"]["resourceVersion"]}, "spec": {"taints": taints}}
            url = self.kube.url("node", self.kube.node_name)
            status, answer = self.kube.request("PATCH", url, patch, content="merge-patch+json")
            if status != 409:
                assert status == 200, answer
                return
