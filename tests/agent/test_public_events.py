"""What of an event reaches other users, and Kubernetes."""

from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from nodevet.api.privacy import public_event
from nodevet.model import Event, EventType
from nodevet.schedulers.kubernetes.events import to_kubernetes_event


def event(kind, **fields):
    return Event(time=datetime.now(UTC), type=EventType(kind), **fields)


@pytest.mark.parametrize(
    ("check", "code", "hidden"),
    [
        ("nhc.cmd_output-m-ok-bin-echo-password-hunter2", "cmd-output", True),
        ("site.test-e-hunter2", "nhc-failed", True),
        ("site.ps_userproc_lineage", "ps-userproc-lineage", True),
        ("nhc.ps_mem-3f2a91c4", "ps-mem", False),
        ("nhc.site", "nhc-failed", False),
        ("licence.server-a", "script-failed", False),
    ],
)
def test_nhc_events_of_0_1_0_are_hidden(check, code, hidden):
    shown = public_event(event("opened", check=check, code=code, message="train.py --token=hunter2"))
    assert ("hunter2" not in repr(shown)) == hidden and shown.code == code


def test_the_note_of_a_pause_stays_out_of_kubernetes():
    message = "left pod a/b running: no permit: root has paused the fleet"
    told = event("action", code="kubernetes-not-evicted", message=f"{message}: ticket 7")
    assert to_kubernetes_event(told, SimpleNamespace(metadata=SimpleNamespace(name="n", uid="1")))["message"] == message


@pytest.mark.parametrize(("code", "kind"), [("new-node", "Normal"), ("xid-79", "Warning")])
def test_a_node_that_is_only_new_is_no_warning_in_kubernetes(code, kind):
    node = SimpleNamespace(metadata=SimpleNamespace(name="n", uid="1"))
    assert to_kubernetes_event(event("opened", code=code, message="why"), node)["type"] == kind
