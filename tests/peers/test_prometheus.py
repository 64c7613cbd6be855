"""A real Prometheus, and its linter."""

import json
import re
import sys

import pytest
from agents import nodevet, until
from hubs import fault
from peers.programs import CHECKOUT, program

ADDRESS, PROMETHEUS = "127.0.0.1:9477", "127.0.0.1:9090"
HUB, DEPLOY = "127.0.0.1:7443", CHECKOUT / "deploy"
AWKWARD = 'mount:/scratch/"é" \\ {x}'
FETCH = "import sys, urllib.request as web; sys.stdout.buffer.write(web.urlopen(sys.argv[1]).read())"


@pytest.fixture
def probe(agent, sandbox):
    agent.tables["metrics"] = {"endpoint": ADDRESS}
    probe = agent.switch()
    agent.start(prefix=sandbox.prefix)
    return probe


def prometheus(sandbox, folder, *jobs):
    """Starts it, and returns a way to ask for the labels of what a query finds."""

    def query(text):
        promtool = program("prometheus/usr/bin/promtool")
        done = sandbox.run(promtool, "query", "instant", "--format=json", f"http://{PROMETHEUS}", text)
        return [] if done.returncode else [sample["metric"] for sample in json.loads(done.stdout)]

    settings = {"global": {"scrape_interval": "1s", "evaluation_interval": "1s"}, "scrape_configs": jobs}
    settings["rule_files"] = [f"{DEPLOY}/prometheus/*.rules.yaml"]
    (config := folder / "prometheus.yml").write_text(json.dumps(settings))
    sandbox.start(
        program("prometheus/usr/bin/prometheus"),
        f"--config.file={config}",
        f"--storage.tsdb.path={folder}/tsdb",
        f"--web.listen-address={PROMETHEUS}",
    )
    return query


def test_prometheus_sees_a_fault_come_and_go(agent, sandbox, probe):
    query = prometheus(sandbox, agent.folder, {"job_name": "nodevet-agent", "static_configs": [{"targets": [ADDRESS]}]})
    until(lambda: query("nodevet_may_start == 1"), "the first scrape", timeout=60)
    probe.finds({"outcome": "fail", "subject": AWKWARD, "code": "odd"})
    agent.client.run()
    (found,) = until(lambda: query("nodevet_fault and on() nodevet_may_start == 0"), "the fault")
    assert found.items() >= {"check": "probe", "subject": AWKWARD, "code": "odd", "severity": "critical"}.items()
    assert [sample["state"] for sample in until(lambda: query("nodevet_state == 1"))] == ["unhealthy"]
    until(lambda: query('ALERTS{alertname="NodevetFault", code="odd"}'), "the rule to match")
    agent.client.clear(all=True)
    until(lambda: query("absent(nodevet_fault) and on() nodevet_may_start == 1"), "the fault to go")
    refused = "up == 0 and scrape_duration_seconds < 1"  # and not merely late, on a busy machine
    assert query(f"absent_over_time(({refused})[10m:500ms])")


def test_promtool_finds_nothing_wrong(agent, sandbox, probe):
    probe.finds({"outcome": "fail", "subject": "gpu:3b:00", "device": {"uuid": "GPU-1"}})
    agent.client.run()
    text = sandbox.output(sys.executable, "-c", FETCH, f"http://{ADDRESS}/metrics", env={"no_proxy": "*"})
    assert "nodevet_fault{" in text and "nodevet_gpu_usable{" in text
    sandbox.output(program("prometheus/usr/bin/promtool"), "check", "metrics", input=text)


def test_the_rules_pass_their_own_tests(sandbox):
    tests = sorted(DEPLOY.glob("prometheus/*.test.yaml"))
    assert sandbox.output(program("prometheus/usr/bin/promtool"), "test", "rules", *tests).count("SUCCESS") == 2


def test_a_hub_scraped_with_a_token_feeds_the_rules_and_every_panel(lite_hub, sandbox):
    keys = lite_hub.folder / "keys"
    nodevet("hub", "credentials", keys, "--hub=127.0.0.1", "--reader=prometheus", check=True)
    lite_hub.tables["notify"] = {"webhook": "http://127.0.0.1:8080/nobody-listens", "group_for": "0.5s"}
    lite_hub.env["no_proxy"] = "*"
    hub = lite_hub.start(prefix=sandbox.prefix, listen=HUB, credentials=keys / "hub", silent_after="1h")
    job = {"job_name": "nodevet-hub", "scheme": "https", "static_configs": [{"targets": [HUB]}]}
    job["tls_config"] = {"ca_file": f"{keys}/ca.crt"}
    job["authorization"] = {"credentials_file": f"{keys}/tokens/prometheus.token"}
    query = prometheus(sandbox, hub.folder, job)
    for number in range(3):
        hub.node(f"gpu{number}").tell(fault())

    def alerts():
        return {each["alertname"] for each in query("ALERTS")}

    wanted = {"NodevetIncident", "NodevetManyNodesOut", "NodevetNotificationsStuck"}
    until(lambda: alerts() == wanted, "the rules to match", timeout=60)
    for name in set(re.findall(r"nodevet_hub_\w+", (DEPLOY / "prometheus/hub.rules.yaml").read_text())):
        until(lambda name=name: query(name), name)
    for panel in json.loads((DEPLOY / "grafana/fleet.json").read_text())["panels"]:
        for target in panel["targets"]:
            text = target["expr"].replace("$job", "nodevet-hub").replace("$__rate_interval", "1m")
            found = until(lambda text=text: query(text), text)
            assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= set(found[0]), text
    text = sandbox.output("curl", "-sS", "--noproxy", "*", "--unix-socket", hub.socket, "http://localhost/metrics")
    assert "nodevet_hub_faults{" in text
    sandbox.output(program("prometheus/usr/bin/promtool"), "check", "metrics", input=text)
