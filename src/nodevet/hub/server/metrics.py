"""Prometheus metrics of the fleet, worked out at each scrape. No label names a node, so their number is bounded."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from nodevet import __version__
from nodevet.api.fleet import STATES, Disruption
from nodevet.hub import brake, notices
from nodevet.hub.core import Hub
from nodevet.hub.idle_tests import TEST_PERMITS
from nodevet.hub.records import CLAIMS, CONNECTIONS, INCIDENTS, NODES, PERMITS
from nodevet.hub.server import http
from nodevet.model import Remedy, as_code
from nodevet.notify.outbox import Progress, last_number

MAX_CODES = 50


class HubCollector(Collector):
    def __init__(self, hub: Hub, targets: list[str]) -> None:
        self._hub = hub
        self._targets = targets
        self._now = hub.store.now()

    def collect(self) -> Iterator[Metric]:
        hub = self._hub
        yield _labelled("info", "The hub's version.", "version", {__version__: 1})
        yield _gauge("database_up", "Whether this hub can use its database.", not hub.store.trouble)
        ours = sum(conn.hub == hub.id for conn in hub.view[CONNECTIONS].values())
        yield _gauge("attached_nodes", "Nodes that report to this hub.", ours)
        yield from self._nodes()
        yield from self._observed()
        yield from self._cap()
        yield from self._brake()
        yield from self._notifications()

    def _nodes(self) -> Iterator[Metric]:
        view = self._hub.view
        states, unplanned = dict.fromkeys(STATES, 0), dict.fromkeys(STATES[2:], 0)
        remedies, codes = dict.fromkeys(map(str, Remedy), 0), Counter[str]()
        planned = late = 0
        for name, node in view[NODES].items():
            states[node.state] += 1
            planned += node.in_maintenance(self._now)
            if node.usable or node.unconfirmed or node.out_for_test:
                continue
            if self._is_excused(name):
                continue
            late += bool(node.maintenance)
            unplanned[node.state] += 1
            if stopping := {as_code(fault.code) for fault in node.verdict.faults if fault.stops_work}:
                remedies[node.verdict.remedy] += 1
                codes.update(stopping)
        yield _labelled("nodes", "Nodes in each state.", "state", states)
        yield _labelled(
            "nodes_out", "Nodes that take no work, unless planned work or a reboot explains it.", "state", unplanned
        )
        yield _gauge("nodes_in_maintenance", "Nodes in maintenance.", planned)
        tested = sum(node.being_tested for node in view[NODES].values())
        yield _gauge("nodes_being_tested", "Nodes under a test's hold.", tested)
        yield _gauge("nodes_not_returned", "Nodes that are not back in time after maintenance.", late)
        behind = sum(bool(node.verdict.reload_error) for node in view[NODES].values())
        yield _gauge("nodes_reload_failed", "Nodes that run on their last good configuration.", behind)
        clashes = sum(bool(node.name_clash) for node in view[NODES].values())
        yield _gauge("name_clashes", "Names under which several agents report.", clashes)
        yield _labelled("nodes_needing", "Nodes that are out with a fault, by their remedy.", "remedy", remedies)
        yield _labelled("faults", "Nodes that are out with a fault of each code.", "code", _commonest(codes))

    def _observed(self) -> Iterator[Metric]:
        verdicts = [node.verdict for node in self._hub.view[NODES].values() if node.would_drain]
        states = {"pending": 0, "unhealthy": 0} | Counter(str(verdict.would_be) for verdict in verdicts)
        yield _labelled("nodes_would_drain", "Nodes that would be drained without observe mode.", "state", states)
        codes = Counter(code for each in verdicts for code in {as_code(fault.code) for fault in each.observed_faults})
        meaning = "Nodes that would be drained for a fault of each code."
        yield _labelled("would_drain_faults", meaning, "code", _commonest(codes))

    def _cap(self) -> Iterator[Metric]:
        view, max_out = self._hub.view, self._hub.options.max_out
        claims = view[CLAIMS].values()
        capped = sum(claim.capped and not claim.absent for claim in claims)
        yield _gauge("nodes_capped", "Nodes with a fault that max_out keeps in service.", capped)
        yield _gauge("max_out_used", "Nodes that are out and count against max_out.", sum(c.slot > 0 for c in claims))
        limit = math.inf if max_out is None else max_out.of(len(view[NODES]))
        yield _gauge("max_out_limit", "How many nodes may be out on unproven evidence.", limit)

    def _brake(self) -> Iterator[Metric]:
        view = self._hub.view
        state = brake.brake_status(view, self._now, self._hub.options)
        unexplained = [each for each in view[INCIDENTS].values() if not all(map(self._is_excused, each.nodes))]
        agreed = sum(bool(each.agreed_by) for each in unexplained)
        counts = {"false": len(unexplained) - agreed, "true": agreed}
        yield _labelled("incidents", "Open incidents that planned work doesn't explain.", "agreed", counts)
        actions = dict.fromkeys(map(str, Disruption), 0) | Counter(str(permit.action) for permit in state.permits)
        actions[Disruption.TEST] = len(view[TEST_PERMITS])
        yield _labelled("permits", "Permits that are held.", "action", actions)
        yield _gauge("permits_limit", "How many permits may be held at once.", state.at_once)
        tests_at_once = self._hub.options.tests_at_once.of(len(view[NODES]))
        yield _gauge("test_permits_limit", "How many idle nodes may be tested at once.", tests_at_once)
        yield _gauge("hourly_permits", "Permits granted within the last hour.", state.this_hour)
        yield _gauge("hourly_permits_limit", "How many permits may be granted in an hour.", state.per_hour)
        yield _gauge("paused", "Whether an operator has paused all disruption.", bool(state.paused))

    def _notifications(self) -> Iterator[Metric]:
        last, known = last_number(self._hub.view[notices.NOTICES]), self._hub.view[notices.PROGRESS]
        progress = {name: known.get(name) or Progress(done=last) for name in self._targets}
        waiting = {name: last - each.done for name, each in progress.items()}
        yield _labelled("notifications_waiting", "Notifications that a target has yet to get.", "target", waiting)
        dropped = CounterMetricFamily(
            "nodevet_hub_notifications_dropped", "Notifications that a target never got.", labels=["target"]
        )
        for name, each in progress.items():
            dropped.add_metric([name], each.dropped)
        yield dropped

    def _is_excused(self, name: str) -> bool:
        view, within = self._hub.view, self._hub.options.return_within
        return notices.seconds_excused(view[NODES][name], view[PERMITS].get(name), self._now, within) > 0


def _commonest(codes: Counter[str]) -> Counter[str]:
    common = Counter(dict(codes.most_common(MAX_CODES)))
    common["other"] += codes.total() - common.total()
    return common


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"nodevet_hub_{name}", meaning, float(value))


def _labelled(name: str, meaning: str, label: str, values: Mapping[str, int]) -> Metric:
    gauge = GaugeMetricFamily(f"nodevet_hub_{name}", meaning, labels=[label])
    for text, value in values.items():
        gauge.add_metric([text], value)
    return gauge


def routes(targets: list[str]) -> list[Route]:
    """Returns the routes for metrics and probes. `targets` are the names of those that this hub notifies."""

    async def scrape(request: Request) -> Response:
        registry = CollectorRegistry()
        registry.register(HubCollector(http.hub_for_reader(request), targets))
        ProcessCollector(registry=registry)
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def ready(request: Request) -> Response:
        """Answers a kubelet or a load balancer, which has no token."""
        trouble = http.hub_of(request).store.trouble
        return Response("no database\n" if trouble else "ready\n", 503 if trouble else 200, media_type="text/plain")

    async def alive(request: Request) -> Response:
        return Response("alive\n", media_type="text/plain")

    return [Route("/metrics", scrape), Route("/readyz", ready), Route("/livez", alive)]
