"""NVRx's own client. It takes almost any mishap for health, so each test also shows that its call ran checks."""

import json
from subprocess import PIPE

import pytest
from agents import NEVER_STALLED, until
from peers import nvrx
from peers.sandbox import Sandbox

CLIENT = """
import json, os, sys
from importlib.metadata import version
replies = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)  # NVRx logs to standard output
from nvidia_resiliency_ext.shared_utils.health_check import NodeHealthCheck
print(version("nvidia-resiliency-ext"), file=replies)
for line in sys.stdin:
    print(json.dumps(NodeHealthCheck(**json.loads(line))()), file=replies)
"""


@pytest.fixture(scope="module", params=nvrx.RELEASES)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def ask(release):
    """Gives the client's answer, and the names of those `switches` that its call ran."""

    def ask(endpoint, switches, **options):
        before = {name: switch.runs for name, switch in switches.items()}
        print(json.dumps({"endpoint": str(endpoint), **options}), file=client.stdin, flush=True)
        healthy = json.loads(client.stdout.readline())
        return healthy, [name for name, switch in switches.items() if switch.runs > before[name]]

    with Sandbox() as sandbox:
        client = sandbox.start(*nvrx.python(release), "-c", CLIENT, stdin=PIPE, stdout=PIPE)
        assert client.stdout.readline().strip() == release
        yield ask


@pytest.mark.parametrize("scheme", ["", "unix://"])
def test_the_answer_follows_the_node(agent, ask, scheme):
    probe = agent.switch()
    agent.start()
    for change, healthy in [(probe.mend, True), (probe.fail, False), (probe.mend, True)]:
        change()
        assert ask(f"{scheme}{agent.socket}", {"probe": probe}) == (healthy, ["probe"])


def test_a_pending_node_fails(agent, machine, ask):
    machine.reboot(uptime=10)
    agent.options |= {"root": machine.root, "boot_grace": "5m"}
    agent.switch("late").fail()  # the agent reruns this one by itself, so it can't show that a call came
    witness = agent.switch("witness")
    agent.start(settled=False)
    until(lambda: agent.verdict().waiting_for == ("late",))
    assert ask(agent.socket, {"witness": witness}) == (False, ["witness"])
    assert agent.verdict().state == "pending"


def test_a_degraded_node_passes(agent, ask):
    probe = agent.switch(severity="warning")
    agent.start()
    probe.fail()
    assert ask(agent.socket, {"probe": probe}) == (True, ["probe"])
    assert agent.verdict().state == "degraded"


def test_observe_mode_passes_a_bad_node(agent, ask):
    agent.options["mode"] = "observe"
    probe = agent.switch()
    agent.start()
    probe.fail()
    assert ask(agent.socket, {"probe": probe}) == (True, ["probe"])
    assert agent.verdict().would_be == "unhealthy"


def test_a_check_that_hangs_or_floods_still_fails_the_node(agent, ask):
    probe = agent.switch(timeout="2s")
    agent.start(prefix=NEVER_STALLED)
    for body in ("sleep 300", "head -c 6000000 /dev/zero | tr '\\0' x; exit 1"):
        probe.does(body)
        assert ask(agent.socket, {"probe": probe}) == (False, ["probe"])


def test_a_call_runs_the_groups_that_it_names_and_never_deep(agent, ask, release):
    switches = {name: agent.switch(name, groups=[name]) for name in ("host", "gpu", "logs", "deep")}
    agent.start()
    quick, old = ["host", "gpu", "logs"], release == "0.6.0"  # which names no group, and ignores `args`
    assert ask(agent.socket, switches) == (True, quick)
    until(lambda: f"asked for {'epilog' if old else 'prolog,epilog,logs,gpu'}:" in agent.log, "the log's line")
    assert ask(agent.socket, switches, args=["--group", "gpu", "deep"]) == (True, quick if old else ["gpu"])
