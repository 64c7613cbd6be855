import http.client
import ssl
from datetime import timedelta

from agents import nodevet
from hubs import fault
from processes import free_port
from prometheus_client.parser import text_string_to_metric_families

from nodevet.model import Maintenance


def test_a_reader_gets_bounded_figures_and_a_probe_needs_no_token(lite_hub):
    port, keys = free_port(), lite_hub.folder / "keys"
    nodevet("hub", "credentials", keys, "--hub=127.0.0.1", "--reader=prometheus", "--fleet-token", check=True)
    hub = lite_hub.start(listen=f"127.0.0.1:{port}", credentials=keys / "hub")

    def get(path, holder=""):
        headers = {"Authorization": f"Bearer {(keys / f'tokens/{holder}.token').read_text().strip()}"} if holder else {}
        context = ssl.create_default_context(cafile=keys / "ca.crt")
        connection = http.client.HTTPSConnection("127.0.0.1", port, context=context)
        connection.request("GET", path, headers=headers)
        answer = connection.getresponse()
        return answer.status, answer.read().decode(), connection.close()

    _, odd, rebooting, away = (hub.node(f"gpu{number}") for number in range(4))
    odd.tell(*(fault(f'code "{number}"\n', remedy="replace") for number in range(60)))
    rebooting.tell(fault())
    assert rebooting.permit() == ""
    away.tell(fault(), maintenance=Maintenance(away.now() + timedelta(hours=1)))

    assert [get("/metrics")[0], get("/metrics", "fleet")[0], get("/readyz")[0], get("/livez")[0]] == [
        401,
        403,
        200,
        200,
    ]
    text = get("/metrics", "prometheus")[1]
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    found = {" ".join([each.name.removeprefix("nodevet_hub_"), *each.labels.values()]): each.value for each in samples}
    wanted = {"nodes healthy": 1, "nodes unhealthy": 3, "nodes_out unhealthy": 2, "nodes_in_maintenance": 1}
    wanted |= {"nodes_needing replace": 1, "permits reboot": 1, "attached_nodes": 4, "faults other": 11}
    assert {key: found[key] for key in wanted} == wanted
    assert sum(key.startswith("faults ") for key in found) == 51 and "gpu1" not in text
