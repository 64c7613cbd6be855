"""A node provider for Ray's autoscaler, over a pool of hosts that the hub lends. Only Ray's head imports this."""

import logging
import os
import threading
from pathlib import Path
from typing import Any

from ray.autoscaler.node_launch_exception import NodeLaunchException
from ray.autoscaler.node_provider import NodeProvider
from ray.util import get_node_ip_address

from nodevet.api.endpoint import Endpoint
from nodevet.api.hub_access import discover
from nodevet.api.hub_client import HubClient
from nodevet.api.leases import Lease, LeaseRequest, Leases, Phase
from nodevet.config import Duration, suggest
from nodevet.errors import BadInput, NoAnswer, NodevetError

KIND, TYPE, STATUS, READY = "ray-node-type", "ray-user-node-type", "ray-node-status", "up-to-date"
_OURS = ("endpoint", "ca", "token_file", "join_within", "head_ip", "head_node_type")
log = logging.getLogger(__name__)


class NodevetProvider(NodeProvider):  # type: ignore[misc]  # Ray is not installed where this is checked
    def __init__(self, provider_config: dict[str, Any], cluster_name: str) -> None:
        super().__init__(provider_config, cluster_name)
        options = provider_config.get("nodevet") or {}
        for unknown in options.keys() - set(_OURS):
            raise BadInput(f"provider.nodevet.{unknown}: unknown key; {suggest(unknown, _OURS)}")
        if not provider_config.get("disable_node_updaters"):
            raise BadInput("set provider.disable_node_updaters to true: the hosts' supervisors start Ray, and not SSH")
        endpoint = Endpoint.parse(options["endpoint"]) if options.get("endpoint") else None
        ca, token = (Path(options[key]).expanduser() if options.get(key) else None for key in ("ca", "token_file"))
        self._hub = HubClient(discover(None, endpoint, ca, token), timeout=10)
        self._within = float(Duration.parse(options.get("join_within", "5m")))
        if not 1 <= self._within <= 86400:
            raise BadInput("provider.nodevet.join_within: must be from a second to a day")
        self._head = os.environ.get("RAY_CLOUD_INSTANCE_ID", "head")
        self._head_ip = options.get("head_ip") or get_node_ip_address()
        self._head_tags = {KIND: "head", TYPE: options.get("head_node_type", "head"), STATUS: READY}
        self._lock = threading.RLock()
        self._leases: dict[str, Lease] = {}
        self._former: dict[str, Lease] = {}  # Ray asks after nodes that it has just terminated
        self._to_end: set[str] = set()
        self._last_error = ""

    def non_terminated_nodes(self, tag_filters: dict[str, str]) -> list[str]:
        """The head and the leased hosts. While the hub is away, they are as they were."""
        with self._lock:
            try:
                if self._to_end:
                    self._post("end", LeaseRequest(pool=self.cluster_name, ids=tuple(self._to_end)))
                    self._to_end = set()
                leases = self._hub.get("leases", Leases, pool=self.cluster_name).leases
                self._former = dict([*(self._former | self._leases).items()][-1000 - len(self._leases) :])
                self._leases, self._last_error = {lease.id: lease for lease in leases}, ""
            except NodevetError as error:
                if self._last_error != str(error):
                    log.warning("nodevet: %s; the workers stay as they are", error)
                self._last_error = str(error)
            nodes = self._head, *(name for name in self._leases if name not in self._to_end)
            return [name for name in nodes if tag_filters.items() <= self.node_tags(name).items()]

    def create_node(self, node_config: dict[str, Any], tags: dict[str, str], count: int) -> None:
        self.create_node_with_resources_and_labels(node_config, tags, count, {}, {})

    def create_node_with_resources_and_labels(
        self,
        node_config: dict[str, Any],
        tags: dict[str, str],
        count: int,
        resources: dict[str, float],
        labels: dict[str, str],
    ) -> None:
        hosts = node_config.get("hosts") or ""
        if node_config.keys() - {"hosts"}:
            raise NodeLaunchException("BadConfiguration", "node_config may have only the key `hosts`", None)
        hosts = ",".join(map(str, hosts)) if isinstance(hosts, list) else str(hosts)
        terms: dict[str, Any] = {"tags": tags, "resources": resources or {}, "labels": labels or {}}
        request = LeaseRequest(pool=self.cluster_name, count=count, hosts=hosts, within=self._within, **terms)
        with self._lock:
            try:
                answer = self._post("take", request)
            except NodevetError as error:
                raise NodeLaunchException(
                    "HubUnavailable" if isinstance(error, NoAnswer) else "BadConfiguration", str(error), None
                ) from None
            self._leases |= {lease.id: lease for lease in answer.leases}
        if answer.shortage:
            raise NodeLaunchException("PoolExhausted", answer.shortage, None)

    def terminate_node(self, node_id: str) -> None:
        self.terminate_nodes([node_id])

    def terminate_nodes(self, node_ids: list[str]) -> None:
        """Ends the leases. If the hub is away, it is told when it is back."""
        with self._lock:
            self._to_end |= set(node_ids) - {self._head}
            self.non_terminated_nodes({})

    def node_tags(self, node_id: str) -> dict[str, str]:
        if node_id == self._head:
            return dict(self._head_tags)
        lease = self._find(node_id)
        return lease.tags | {STATUS: READY if lease.phase is Phase.JOINED else lease.phase.value} if lease else {}

    def set_node_tags(self, node_id: str, tags: dict[str, str]) -> None:
        with self._lock:
            if node_id == self._head:
                self._head_tags |= tags
            else:
                answer = self._post("tag", LeaseRequest(pool=self.cluster_name, ids=(node_id,), tags=tags))
                self._leases |= {lease.id: lease for lease in answer.leases if lease.id == node_id}

    def internal_ip(self, node_id: str) -> str:
        if node_id == self._head:
            return str(self._head_ip)
        return lease.address or lease.host if (lease := self._find(node_id)) else ""

    def external_ip(self, node_id: str) -> str:
        return self.internal_ip(node_id)

    def is_running(self, node_id: str) -> bool:
        return not self.is_terminated(node_id)

    def is_terminated(self, node_id: str) -> bool:
        return node_id != self._head and (node_id not in self._leases or node_id in self._to_end)

    def _find(self, node_id: str) -> Lease | None:
        return self._leases.get(node_id) or self._former.get(node_id)

    def _post(self, verb: str, request: LeaseRequest) -> Leases:
        return self._hub.post(f"leases/{verb}", request, Leases)
