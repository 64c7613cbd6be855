from datetime import UTC, datetime

import pytest

from nodevet.model import ClearsOn, Fault, Remedy, Scope, Severity, State, Verdict
from nodevet.schedulers.kubernetes.options import KubernetesOptions
from nodevet.schedulers.kubernetes.patches import taint_for

UNHEALTHY, PENDING = "nodevet.io/unhealthy", "nodevet.io/pending"


def broken(scope):
    about = {"check": "gpu", "subject": "gpu:0000:3b:00", "code": "bad", "message": "it is broken"}
    effect = {"severity": Severity.CRITICAL, "remedy": Remedy.NONE, "clears_on": ClearsOn.PASSES}
    fault = Fault(scope=scope, since=datetime.now(UTC), **about, **effect)
    return Verdict(node="n", state=State.UNHEALTHY, faults=(fault,))


@pytest.mark.parametrize(
    ("verdict", "plugin", "rebooting", "taint"),
    [
        (Verdict(node="n", state=State.DEGRADED), False, False, None),
        (Verdict(node="n", state=State.PENDING), True, False, PENDING),
        (broken(Scope.NODE), True, False, UNHEALTHY),
        (broken(Scope.DEVICE), False, False, UNHEALTHY),
        (broken(Scope.DEVICE), True, False, None),
        (broken(Scope.DEVICE), True, True, UNHEALTHY),
    ],
)
def test_which_taint_a_node_gets(verdict, plugin, rebooting, taint):
    assert taint_for(verdict, KubernetesOptions(device_plugin=plugin), rebooting) == taint
