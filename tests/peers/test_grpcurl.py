"""grpcurl, which knows nothing of nodevet but what reflection tells it."""

import json
import shutil
from subprocess import PIPE

import pytest
import trustme
from peers.programs import program

pytestmark = pytest.mark.may_skip(not shutil.which("micromamba"))
ADDRESS = "127.0.0.1:7443"


@pytest.fixture
def certify(agent):
    """Turns on TCP. Gives a function that makes grpcurl's options for a certificate."""
    ours, ca = trustme.CA(), agent.folder / "ca.pem"
    ours.cert_pem.write_to_path(ca)

    def issue(name, authority=ours):
        pem = agent.folder / f"{name}.pem"
        authority.issue_cert(name, common_name=name).private_key_and_cert_chain_pem.write_to_path(pem)
        return pem

    def certify(*args):
        pem = args and issue(*args)
        return "-cacert", ca, *(("-cert", pem, "-key", pem) if pem else ())

    agent.options["listen"] = ADDRESS
    agent.tables["tls"] = {"ca": ca, "cert": (pem := issue("127.0.0.1")), "key": pem, "operators": ["admin"]}
    return certify


def command(options, address, *words, data=None):
    request = () if data is None else ("-d", json.dumps(data))
    return program("grpcurl/bin/grpcurl"), "-max-time", 30, *options, *request, address, *words


@pytest.fixture(params=["socket", "tls"])
def grpcurl(request, agent, sandbox, certify):
    """Makes the command line for a call to a running agent."""
    way = (["-plaintext"], f"unix://{agent.socket}") if request.param == "socket" else (certify("reader"), ADDRESS)
    agent.start(prefix=sandbox.prefix)
    return lambda *words, data=None: command(*way, *words, data=data)


def test_reflection_lists_and_describes_everything(sandbox, grpcurl):
    services = set(sandbox.output(*grpcurl("list")).split())
    assert services >= {"nodevet.v1.Agent", "nvhcd.HealthCheckService", "grpc.health.v1.Health"}
    everything = sandbox.output(*grpcurl("describe"))
    assert "rpc WatchVerdicts" in everything and "rpc RunHealthCheck" in everything
    assert "google.protobuf.Timestamp since" in sandbox.output(*grpcurl("describe", "nodevet.v1.Fault"))


def test_get_verdict(agent, sandbox, grpcurl):
    agent.client.report("the fan has stopped")
    verdict = json.loads(sandbox.output(*grpcurl("nodevet.v1.Agent/GetVerdict")))
    assert (verdict["node"], verdict["state"]) == ("gpu017", "unhealthy")
    assert verdict["faults"][0]["message"] == "the fan has stopped"


def test_a_stream_follows_the_verdict(agent, sandbox, grpcurl):
    stream = sandbox.start(*grpcurl("nodevet.v1.Agent/WatchVerdicts"), stdout=PIPE)
    states = (line.split('"')[3] for line in stream.stdout if line.startswith('  "state"'))
    assert next(states) == "healthy"
    agent.client.report("the fan has stopped")
    assert next(states) == "unhealthy"


def test_grpc_health_is_the_agents_and_not_the_nodes(agent, sandbox, grpcurl):
    agent.client.report("the fan has stopped")
    for service in ("", "nodevet.v1.Agent"):
        reply = sandbox.output(*grpcurl("grpc.health.v1.Health/Check", data={"service": service}))
        assert json.loads(reply) == {"status": "SERVING"}
    assert "NotFound" in sandbox.run(*grpcurl("grpc.health.v1.Health/Check", data={"service": "other"})).stderr


def test_over_tcp_only_an_operators_certificate_changes_anything(agent, sandbox, certify):
    def report(options):
        return sandbox.run(*command(options, ADDRESS, "nodevet.v1.Agent/Report", data={"message": "by grpcurl"}))

    agent.start(prefix=sandbox.prefix)
    assert "PermissionDenied" in report(certify("reader")).stderr
    for options in (certify(), certify("admin", trustme.CA()), ["-plaintext"]):
        assert sandbox.run(*command(["-connect-timeout", 2, *options], ADDRESS, "list")).returncode
    assert agent.verdict().state == "healthy"
    assert json.loads(report(certify("admin")).stdout)["verdict"]["state"] == "unhealthy"
