"""One node and a hub, which show each symptom in turn."""

from agents import until
from hubs import fault


def _outcomes(node):
    return {check.name: check.outcome for check in node.agent.verdict().checks}


def a_gpu_needs_a_reset(node):
    node.gpus.set(3, action=1)
    node.agent.check("gpu", "gpu")
    node.agent.start()
    until(lambda: node.agent.verdict().faults)


def a_file_server_hangs(node):
    node.hub.start(silent_after="1h")
    hung = {"check": "scratch", "subject": "mount:/scratch", "shared": True, "remedy": "investigate"}
    hung |= {"clears_on": "passes", "message": "/scratch hangs: no answer within 5s"}
    for number in range(1, 9):
        node.hub.node(f"gpu00{number}").tell(fault("mount-hung", ago=5 * number, **hung))
    until(lambda: [incident.count for incident in node.hub.status().incidents] == [8])


def the_agent_has_stopped(node):
    node.agent.stop()


def a_mount_is_late_after_a_boot(node):
    node.gpus.set(3, action=0)
    node.machine.reboot()
    node.agent.options["boot_grace"] = "1h"
    node.agent.check("scratch", "mount", path="/scratch")
    node.agent.start(settled=False)
    until(lambda: _outcomes(node) == {"gpu": "pass", "scratch": "fail"} and not node.agent.verdict().faults)


def a_script_is_missing(node):
    del node.agent.checks["scratch"]
    node.agent.check("licence", "script", command=["/etc/nodevet/licence.sh"])
    node.agent.reload()
    until(lambda: _outcomes(node).get("licence") == "unknown")
    node.agent.becomes("degraded")


def a_node_is_silent(node):
    node.hub.stop()
    node.hub.start(state_dir=node.folder("second-hub"), silent_after="1s")
    node.hub.node("gpu042").hang_up()
    node.hub.shows(gpu042="silent")


def a_fault_is_only_observed(node):
    del node.agent.checks["licence"]
    node.agent.options["boot_grace"] = "0s"
    node.agent.check("scratch", "mount", path="/scratch", mode="observe")
    node.agent.reload()
    until(lambda: node.agent.verdict().faults)
