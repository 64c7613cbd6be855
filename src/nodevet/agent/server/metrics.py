"""Prometheus metrics, worked out from the verdict at each scrape."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, PROCESS_COLLECTOR, generate_latest
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from nodevet import __version__, policy
from nodevet.agent.core import Agent
from nodevet.model import ComparedMeasurement, Comparison, HoldKind, Outcome, State, Verdict

MAX_REQUEST = 8192


class AgentCollector(Collector):
    def __init__(self, verdict: Verdict, measurements: Sequence[ComparedMeasurement] = ()) -> None:
        self._verdict = verdict
        self._measurements = measurements

    def collect(self) -> Iterator[Metric]:
        verdict = self._verdict
        yield _gauge("info", "The agent's node and version.", [({"node": verdict.node, "version": __version__}, 1)])
        yield _gauge("may_start", "Whether work on all GPUs may start.", [({}, policy.may_start(verdict))])
        yield _gauge("maintenance", "Whether the node is in maintenance.", [({}, bool(verdict.maintenance))])
        capped = any(fault.capped for fault in verdict.faults)
        yield _gauge("capped", "Whether the hub's max_out keeps the node in service with a fault.", [({}, capped)])
        yield _gauge("would_drain", "Whether only observe mode lets work start.", [({}, verdict.would_drain)])
        stale = bool(verdict.reload_error)
        yield _gauge("config_reload_failed", "Whether the agent runs on its last good configuration.", [({}, stale)])
        yield _gauge("state", "1 for the verdict's state.", [({"state": s}, s is verdict.state) for s in State])
        keys = ("check", "subject", "code", "severity", "remedy", "shared", "observed", "silenced")
        faults = [({key: getattr(f, key) for key in keys}, f) for f in verdict.faults]
        yield _gauge("fault", "1 for each open fault.", [(labels, 1) for labels, _ in faults])
        since = [({key: labels[key] for key in keys[:3]}, fault.since.timestamp()) for labels, fault in faults]
        yield _gauge("fault_since_timestamp_seconds", "When each open fault began.", since)
        outcomes = [({"check": c.name, "outcome": o}, o is c.outcome) for c in verdict.checks for o in Outcome]
        yield _gauge("check_outcome", "1 for each check's latest outcome.", outcomes)
        durations = [({"check": check.name}, check.duration_ms / 1000) for check in verdict.checks]
        yield _gauge("check_duration_seconds", "How long each check's latest try took.", durations)
        gpus = [({"subject": g.subject, "uuid": g.uuid}, g.state is not State.UNHEALTHY) for g in verdict.gpus]
        yield _gauge("gpu_usable", "Whether a GPU is free of critical faults.", gpus)
        held = [({"kind": kind}, any(hold.kind is kind for hold in verdict.holds)) for kind in HoldKind]
        yield _gauge("hold", "Whether the node, or a device of it, is under a hold of this kind.", held)
        waiting = any(hold.waiting for hold in verdict.holds)
        yield _gauge("hold_waiting", "Whether a test still waits for the node's jobs to end.", [({}, waiting)])
        rows = [({key: getattr(m, key) for key in ("check", "subject", "name", "unit")}, m) for m in self._measurements]
        yield _gauge("measurement", "Each latest measurement, in its unit.", [(labels, m.value) for labels, m in rows])
        compared = [(labels, m, m.expected) for labels, m in rows if m.expected is not None]
        expected = [(labels, value) for labels, _, value in compared]
        yield _gauge("measurement_expected", "What a measurement was compared with.", expected)
        outliers = [(labels, m.comparison is Comparison.OUTLIER) for labels, m, _ in compared]
        yield _gauge("measurement_outlier", "Whether a measurement that was compared is an outlier.", outliers)
        times = [({"check": check}, time.timestamp()) for check, time in {m.check: m.time for _, m in rows}.items()]
        yield _gauge("measurement_timestamp_seconds", "When each check last measured.", times)


def _gauge(name: str, meaning: str, samples: Sequence[tuple[Mapping[str, object], float]]) -> Metric:
    gauge = Gauge(f"nodevet_{name}", meaning)
    for labels, value in samples:
        texts = {key: str(label).lower() if isinstance(label, bool) else str(label) for key, label in labels.items()}
        gauge.add_sample(gauge.name, texts, float(value))
    return gauge


class MetricsProtocol(asyncio.Protocol):
    """Serves just enough HTTP for a scrape. prometheus-client's own server starts a thread for every client."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._request = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._request += data
        if len(self._request) > MAX_REQUEST:
            self._reply("431 Request Header Fields Too Large", b"")
        elif b"\n\n" in self._request.replace(b"\r", b""):
            if self._request.replace(b"?", b" ").split()[:2] == [b"GET", b"/metrics"]:
                collectors = (
                    AgentCollector(self._agent.ledger.verdict, self._agent.measurements.latest()),
                    PROCESS_COLLECTOR,
                )
                self._reply("200 OK", b"".join(map(generate_latest, collectors)))
            else:
                self._reply("404 Not Found", b"try GET /metrics\n")

    def _reply(self, status: str, body: bytes) -> None:
        head = f"HTTP/1.1 {status}\r\nContent-Type: {CONTENT_TYPE_PLAIN_0_0_4}\r\nContent-Length: {len(body)}\r\n"
        self._transport.write(f"{head}Connection: close\r\n\r\n".encode() + body)
        self._transport.close()
