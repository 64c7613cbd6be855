"""What a real API server won't do on request: throttle, or talk nonsense. And wrong configuration."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise

import pytest
from agents import nodevet, until


@pytest.fixture
def server(agent):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(time.monotonic())
            self.send_response(server.status)
            self.send_header("Retry-After", "1")
            self.end_headers()
            self.wfile.write(b"<html>\x1b[31mslow down")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.status = [], 429
        config = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "users": [{"name": "u", "user": {"token": "s3cret"}}],
            "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}],
        }
        (file := agent.folder / "kubeconfig").write_text(json.dumps(config))
        agent.tables["kubernetes"] = {"kubeconfig": file}
        agent.env["no_proxy"] = "*"
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server
        server.shutdown()


def test_throttling_is_obeyed_and_told_once(agent, server):
    agent.start()
    until(lambda: len(server.asked) >= 3, "three tries")
    first, second = (later - earlier for earlier, later in pairwise(server.asked[:3]))
    assert first >= 1.5
    assert second >= 2
    (told,) = agent.events("kubernetes-trouble")
    assert "429: <html>slow down" in told.message
    assert agent.verdict().state == "healthy"


def test_nonsense_changes_no_verdict(agent, server):
    server.status = 200
    agent.start()
    assert "makes no sense" in until(lambda: agent.events("kubernetes-trouble"))[0].message
    assert agent.verdict().state == "healthy"


def test_a_broken_kubeconfig_is_named_and_not_quoted(agent):
    (file := agent.folder / "kubeconfig").write_text("users: [token: s3cret\n")
    agent.tables["kubernetes"] = {"kubeconfig": file}
    agent.start()
    assert str(file) in until(lambda: agent.events("kubernetes-trouble"))[0].message
    assert "s3cret" not in agent.log


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"taint": "nodevet.io/unhealthy:NoSchedule"}, "no value or effect"),
        ({"startup_taints": ["node.kubernetes.io/unschedulable"]}, "belongs to Kubernetes"),
        ({"resource": "gpu"}, "not a domain and a name"),
        ({"replace_condition": "Ready"}, "belongs to Kubernetes"),
        ({"replace_condition": "GPU is bad"}, "not a condition's type"),
        ({"replace_reason": "Broken"}, "needs replace_condition"),
        ({"dra_only": True, "device_plugin": True}, "can't be on with device_plugin"),
        ({"mark_peers_for": "0s"}, "set mark_peers = false"),
        ({"evicts": True}, "did you mean 'evict'"),
    ],
)
def test_a_wrong_option_is_explained(agent, options, words):
    agent.tables["kubernetes"] = options
    done = nodevet("serve", "--config", agent.write())
    assert done.returncode == 2
    assert words in done.stderr
