"""Files as editors, spreadsheets and other programs really write them give what the plain file gives."""

import json
import textwrap
from datetime import UTC, datetime

import pytest
from agents import nodevet

from nodevet.api.endpoint import Tls
from nodevet.api.hub_access import FleetOptions
from nodevet.checks import script_output
from nodevet.checks.kernel.dates import parse_date
from nodevet.checks.kernel.rules import Rules
from nodevet.checks.kernel.scan import scan
from nodevet.hub.credentials import Authority
from nodevet.hub.server.access import HubCredentials
from nodevet.schedulers.kubernetes.api_server import ApiServer
from nodevet.schedulers.kubernetes.errors import KubernetesError
from nodevet.schedulers.kubernetes.options import KubernetesOptions

SAVED = {
    "indented": lambda text: textwrap.indent(text, "    ").encode(),
    "notepad": lambda text: text.replace("\n", " \r\n").encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "joined": lambda text: text.replace("-----BEGIN", "\ufeff-----BEGIN").encode(),
}
MEASURED = {"name": "gemm", "value": 640.5}
FINDING = {"outcome": "fail", "subject": "fan:1", "device": {"uuid": "F7", "index": 3}, "measurements": [MEASURED]}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_certificates(tmp_path, monkeypatch, save):
    monkeypatch.delattr("os.memfd_create", raising=False)  # as in conda's Python
    Authority(tmp_path).hub(["localhost"])
    for file in (*tmp_path.rglob("*.pem"), *tmp_path.rglob("*.crt")):
        file.write_bytes(save(file.read_text()))
    Authority(tmp_path).node("gpu017")
    ca, own = tmp_path / "ca.crt", tmp_path / "hub/hub.pem"
    contexts = (
        Tls(ca, own, own).context(server=True),
        FleetOptions(ca=ca, cert=own).context("h2"),
        HubCredentials(tmp_path / "hub").context(),
    )
    assert [context.cert_store_stats()["x509_ca"] for context in contexts] == [1, 1, 1]
    assert contexts[1].check_hostname


@pytest.mark.parametrize(
    "written",
    [
        FINDING | dict.fromkeys(("code", "message", "remedy", "evidence")),
        FINDING | {"measurements": [MEASURED | {"unit": None, "setup": None}]},
        FINDING | {"device": {"uuid": "F7", "index": "3", "serial": None}},
        FINDING | {"device": {"UUID": "F7", "Index": 3.0}},
        {"Findings": [{key.title(): value for key, value in FINDING.items()}]},
    ],
    ids=["nulls", "nulls in a measurement", "a number as text", "a number with a point", "capitals"],
)
def test_a_scripts_findings(written):
    plain = script_output.parse(json.dumps(FINDING))
    assert script_output.parse(json.dumps(written)) == plain != []
    assert [finding.device for finding in script_output.bad_findings(f"{json.dumps(written)}\n{{")] == [plain[0].device]


@pytest.mark.parametrize(
    "date",
    [
        "2026/03/02 13:05:00",
        "2026/3/2 1:05 PM",
        "02.03.2026 13:05",
        "2 Mar 2026 13:05:00",
        "02-Mar-2026 13:05:00.000",
        "Mar 2, 2026 @ 13:05:00.000",
        "March 2, 2026, 1:05:00 pm",
    ],
)
def test_the_dates_of_a_table_of_kernel_lines(date):
    table = f'time,message\n"{date} UTC","NVRM: Xid (PCI:0000:5e:00): 79, GPU has fallen off the bus."\n'
    (verdict,) = scan([table.encode()], Rules.load(())).verdicts
    assert verdict.faults[0].since == datetime(2026, 3, 2, 13, 5, tzinfo=UTC)


def test_a_date_that_may_be_either_of_two_days_is_not_guessed():
    assert parse_date("02/03/2026 13:05:00") is None
    assert parse_date("2026/03/02 12:05 AM UTC").hour == 0
    assert parse_date("2026/03/02 10:00:00 GMT+0800").hour == 2


@pytest.mark.parametrize(
    ("line", "more", "status", "said"),
    [('max_out = "10%"', (), 0, "would listen on"), ("max_uot = 3", ("--node", "gpu017"), 2, "max_out")],
)
def test_doctor_reads_the_hubs_table(tmp_path, line, more, status, said):
    own = f'default_checks = false\nendpoint = "{tmp_path}/agent.sock"\nstate_dir = "{tmp_path}"'
    (file := tmp_path / "nodevet.toml").write_text(f"[agent]\n{own}\n[hub]\n{line}\n")
    done = nodevet("doctor", "--config", file, "--json", *more)
    (remark,) = (each for each in json.loads(done.stdout)["remarks"] if each["about"] == "hub")
    assert done.returncode == status and said in remark["message"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"users:\n\t- token: s3cret\n", "YAML at line 2$"), ("users: []".encode("utf-16"), "UTF-8"), (b"", "clusters")],
)
def test_a_kubeconfig_that_cannot_be_used_says_why(tmp_path, data, cause):
    (file := tmp_path / "kubeconfig").write_bytes(data)
    with pytest.raises(KubernetesError, match=cause):
        ApiServer("gpu017", KubernetesOptions(kubeconfig=file))._new_client()


def test_a_script_s_table_with_a_column_named_outcome_is_no_finding():
    assert script_output.parse('"Test","Outcome"\n"fan","ok"\n') == []
