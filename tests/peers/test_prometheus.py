"""A real Prometheus, and its linter."""

import json
import sys

import pytest
from agents import until
from peers.programs import program

ADDRESS, PROMETHEUS = "127.0.0.1:9477", "127.0.0.1:9090"
AWKWARD = 'mount:/scratch/"é" \\ {x}'
FETCH = "import sys, urllib.request as web; sys.stdout.buffer.write(web.urlopen(sys.argv[1]).read())"


@pytest.fixture
def probe(agent, sandbox):
    agent.tables["metrics"] = {"endpoint": ADDRESS}
    probe = agent.switch()
    agent.start(prefix=sandbox.prefix)
    return probe


def test_prometheus_sees_a_fault_come_and_go(agent, sandbox, probe):
    def query(text):
        promtool = program("prometheus/usr/bin/promtool")
        done = sandbox.run(promtool, "query", "instant", "--format=json", f"http://{PROMETHEUS}", text)
        return [] if done.returncode else [sample["metric"] for sample in json.loads(done.stdout)]

    job = {"job_name": "nodevet", "scrape_interval": "1s", "static_configs": [{"targets": [ADDRESS]}]}
    (config := agent.folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    sandbox.start(
        program("prometheus/usr/bin/prometheus"),
        f"--config.file={config}",
        f"--storage.tsdb.path={agent.folder}/tsdb",
        f"--web.listen-address={PROMETHEUS}",
    )
    until(lambda: query("nodevet_may_start == 1"), "the first scrape", timeout=60)
    probe.finds({"outcome": "fail", "subject": AWKWARD, "code": "odd"})
    agent.client.run()
    (fault,) = until(lambda: query("nodevet_fault and on() nodevet_may_start == 0"), "the fault")
    assert fault.items() >= {"check": "probe", "subject": AWKWARD, "code": "odd", "severity": "critical"}.items()
    assert [sample["state"] for sample in query("nodevet_state == 1")] == ["unhealthy"]
    agent.client.clear(all=True)
    until(lambda: query("absent(nodevet_fault) and on() nodevet_may_start == 1"), "the fault to go")
    assert query("min_over_time(up[10m]) == 1")


def test_promtool_finds_nothing_wrong(agent, sandbox, probe):
    probe.finds({"outcome": "fail", "subject": "gpu:3b:00", "device": {"uuid": "GPU-1"}})
    agent.client.run()
    text = sandbox.output(sys.executable, "-c", FETCH, f"http://{ADDRESS}/metrics", env={"no_proxy": "*"})
    assert "nodevet_fault{" in text and "nodevet_gpu_usable{" in text
    sandbox.output(program("prometheus/usr/bin/promtool"), "check", "metrics", input=text)
