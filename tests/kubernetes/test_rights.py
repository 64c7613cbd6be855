"""Which missing rights `doctor` reports."""

import asyncio
from types import SimpleNamespace

import pytest

from nodevet.schedulers.kubernetes.integration import _missing_rights
from nodevet.schedulers.kubernetes.options import KubernetesOptions


class ObserversRole:
    """An API server that grants what the chart grants in observe mode."""

    async def find_resource(self, group, resource):
        return True

    async def is_allowed(self, verb, resource):
        return (verb, resource) != ("create", "devicetaintrules.resource.k8s.io")


@pytest.mark.parametrize(
    ("observing", "said"),
    [(True, []), (False, ["these credentials may not create devicetaintrules.resource.k8s.io"])],
)
def test_only_an_agent_that_enforces_needs_to_create_device_taints(observing, said):
    settings = SimpleNamespace(observing=observing, repairs=False)
    found = asyncio.run(_missing_rights(ObserversRole(), settings, KubernetesOptions()))
    assert [message for _, message in found] == said
