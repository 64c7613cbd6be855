from datetime import UTC, datetime

import pytest
from msgspec.structs import replace

from nodevet.model import ClearsOn, Fault, Maintenance, Remedy, Scope, Severity, State, Verdict
from nodevet.schedulers.kubernetes.options import KubernetesOptions
from nodevet.schedulers.kubernetes.patches import taint_for
from nodevet.schedulers.kubernetes.preview import Preview, preview_of
from nodevet.schedulers.kubernetes.replacement import find_reason_to_replace

UNHEALTHY, PENDING = "nodevet.io/unhealthy", "nodevet.io/pending"


def broken(scope, **changes):
    about = {"check": "gpu", "subject": "gpu:0000:3b:00", "code": "bad", "message": "it is broken"}
    effect = {"severity": Severity.CRITICAL, "remedy": Remedy.NONE, "clears_on": ClearsOn.PASSES}
    fault = Fault(scope=scope, since=datetime.now(UTC), **about, **effect)
    return Verdict(node="n", state=State.UNHEALTHY, faults=(replace(fault, **changes),))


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


def test_a_device_taint_stands_in_for_the_nodes_only_with_dra_only():
    gpus, dra_only = ["gpu:0000:3b:00"], KubernetesOptions(dra_only=True)
    assert taint_for(broken(Scope.DEVICE), dra_only, tainted_gpus=gpus) is None
    assert taint_for(broken(Scope.DEVICE), dra_only) == UNHEALTHY
    assert taint_for(broken(Scope.NODE), dra_only, tainted_gpus=gpus) == UNHEALTHY
    assert taint_for(broken(Scope.DEVICE), KubernetesOptions(), tainted_gpus=gpus) == UNHEALTHY


def test_the_preview_shows_only_what_observing_holds_back():
    def observed(scope, **changes):
        return replace(broken(scope, observed=True, **changes), state=State.DEGRADED, would_be=State.UNHEALTHY)

    plain, plugin = KubernetesOptions(), KubernetesOptions(device_plugin=True, evict=True)
    assert preview_of(broken(Scope.NODE), plain) == Preview()
    assert preview_of(observed(Scope.DEVICE), plain).would_taint == "unhealthy"
    label, text = preview_of(observed(Scope.DEVICE, evicts=True), plugin)
    assert label is None
    assert text.startswith("withhold gpu:0000:3b:00,\nand evict")
    dead, replacing = (
        observed(Scope.NODE, remedy=Remedy.REBOOT, evicts=True),
        KubernetesOptions(replace_condition="Gpu"),
    )
    assert "have the node replaced" in preview_of(dead, replacing).would_do
    assert "and repair it\nbecause" in preview_of(dead, replacing, repairs=True).would_do
    starting = Verdict(node="n", state=State.HEALTHY, would_be=State.PENDING)
    assert preview_of(starting, plain).would_taint == "pending"


@pytest.mark.parametrize(
    ("changes", "will_repair", "replaced"),
    [
        ({"remedy": Remedy.REPLACE}, True, True),
        ({"remedy": Remedy.REBOOT}, False, True),
        ({"remedy": Remedy.RESET_GPU}, False, True),
        ({"remedy": Remedy.INVESTIGATE, "clears_on": ClearsOn.OPERATOR}, True, True),  # it outlived its repairs
        ({"remedy": Remedy.REBOOT}, True, False),
        ({"remedy": Remedy.REBOOT, "clears_on": ClearsOn.VERIFICATION}, False, False),
        ({"remedy": Remedy.INVESTIGATE}, False, False),  # a script with evict = true
        ({"remedy": Remedy.INVESTIGATE, "clears_on": ClearsOn.OPERATOR, "evicts": False}, False, False),  # a report
        ({"remedy": Remedy.REPLACE, "shared": True}, False, False),
        ({"remedy": Remedy.REPLACE, "observed": True}, False, False),
        ({"remedy": Remedy.REPLACE, "silenced": True}, False, False),
        ({"remedy": Remedy.REPLACE, "severity": Severity.WARNING}, False, False),
    ],
)
def test_which_faults_have_the_node_replaced(changes, will_repair, replaced):
    verdict = broken(Scope.NODE, **{"evicts": True} | changes)
    assert bool(find_reason_to_replace(verdict, will_repair)) == replaced
    assert not find_reason_to_replace(replace(verdict, maintenance=Maintenance(datetime.now(UTC))), will_repair)


@pytest.mark.parametrize(
    ("written", "meant"), [(True, "True"), (False, "False"), (" true", "True"), ("FALSE", "False")]
)
def test_the_replacements_status_may_be_written_in_any_way(written, meant):
    assert KubernetesOptions(replace_status=written).status_to_replace == meant
