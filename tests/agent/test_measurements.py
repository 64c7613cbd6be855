"""A node's measurements: how they are compared, confirmed, stored and exported."""

import asyncio
import json
import resource
import signal
import sqlite3
import urllib.request

import pytest
from agents import until
from gpu.standin import COMPILER, StandIn
from guards import own_process_table
from measuring import SLOW, in_turn, run_alone, run_test, speeds
from msgspec.structs import replace
from processes import free_port

from nodevet import policy
from nodevet.agent.comparer import Comparer
from nodevet.agent.ledger import Ledger
from nodevet.agent.measurements import MAX_STORED, Measurements
from nodevet.checks import Check, passed
from nodevet.checks.active.base import measured
from nodevet.checks.attempt import sanitize
from nodevet.host import Host
from nodevet.host.workload import Workload
from nodevet.model import Device, Measurement


@pytest.fixture(autouse=True)
def no_other_jobs(agent):
    own_process_table(agent)


def test_a_slow_gpu_is_confirmed_named_and_cleared_by_the_same_test(agent, load):
    other = agent.switch("other", groups=["deep"])
    load.finds(*speeds(640, 645, 635, 540))
    status, report = run_test(agent.start())
    assert (status, load.runs, other.runs) == (1, 2, 1)
    (outlier,) = report["outliers"]
    assert [outlier[key] for key in ("node", "subject", "name", "value", "expected")] == [
        "gpu017",
        SLOW,
        "gemm",
        540,
        637.5,
    ]
    (fault,) = agent.verdict().faults
    assert (fault.check, fault.subject, fault.code, fault.scope) == ("load", SLOW, "outlier", "device")

    assert report["notes"] == []

    status, report = run_test(agent, "--check", "other")
    assert status == 0 and f"still has a fault that keeps work out: {SLOW}" in report["notes"][0]
    assert agent.verdict().state == "unhealthy"
    load.finds(*speeds(640, 645, 635, 638))
    assert run_test(agent)[0] == 0
    assert agent.verdict().state == "healthy"


def test_one_slow_run_is_no_fault_and_a_wrong_answer_needs_no_second(agent, load):
    in_turn(load, speeds(640, 640, 640, 500), speeds(640, 640, 640, 640))
    assert not agent.start().client.test().found_fault
    assert (load.runs, agent.events("opened")) == (2, [])

    wrong = {"outcome": "fail", "subject": "gpu:0000:00:00", "code": "wrong-answer"}
    in_turn(load, [wrong, *speeds(640, 640, 640, 500)[1:]], speeds(640, 640, 640, 640))
    assert [each.code for each in agent.client.test().problems] == ["wrong-answer"]
    assert [each.code for each in agent.verdict().faults] == ["wrong-answer"]


def test_a_suspect_that_is_not_measured_again_is_no_pass(agent, load):
    in_turn(load, speeds(640, 640, 640, 500), [*speeds(640, 640, 640), {"outcome": "pass", "subject": SLOW}])
    status, report = run_test(agent.start())
    assert (status, [each["subject"] for each in report["untested"]]) == (3, [SLOW])
    assert not agent.verdict().faults


def test_the_past_is_frozen_and_outlasts_a_crash(agent, load):
    agent.start()
    for value in 100, 101, 99, 96, 93, 91:  # each is within 10% of the one before
        load.finds(*speeds(value))
        assert not agent.client.test().found_fault
    agent.stop(signal.SIGKILL)
    load.finds(*speeds(88))
    (outlier,) = agent.start().client.test().outliers
    assert (outlier.expected, outlier.against) == (100, "past")


def test_measurements_are_stored_once_the_disk_has_room_again(agent, load):
    load.finds(*speeds(640))
    limits = resource.prlimit(agent.start().process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(agent.process.pid, resource.RLIMIT_FSIZE, (4000, limits[1]))
    assert agent.client.test().measurements
    resource.prlimit(agent.process.pid, resource.RLIMIT_FSIZE, limits)
    agent.client.report("this is written at once")
    until(lambda: b"TFLOP/s" in (agent.state_dir / "state.db").read_bytes())


def test_forget_accepts_the_difference_and_holds_the_device_to_that(agent, load):
    load.finds(*speeds(640, 640, 640, 500))
    assert agent.start().client.test().found_fault
    agent.client.clear("outlier")
    assert agent.client.test().found_fault
    agent.client.clear("outlier", forget=True)
    assert not agent.client.test().found_fault
    load.finds(*speeds(640, 640, 640, 400))
    assert [each.expected for each in agent.client.test().outliers] == [500]


def test_a_quick_check_is_compared_and_exported(agent):
    port = free_port()
    agent.tables["metrics"] = {"endpoint": f"127.0.0.1:{port}"}
    probe = agent.switch()
    probe.finds(*speeds(640, 640, 640, 500, name='a "b"\x1b[31m\nc'))
    assert [each.code for each in agent.start().verdict().faults] == ["outlier"]
    text = urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()
    labels = f'{{check="probe",name="a \\"b\\" c",subject="{SLOW}",unit="TFLOP/s"}}'
    for metric, value in ("measurement", 500), ("measurement_expected", 640), ("measurement_outlier", 1):
        assert f"nodevet_{metric}{labels} {value}.0\n" in text
    assert "500 -22% OUTLIER" in agent.cli("test", "--last").stdout

    probe.finds(*speeds(640, 640, 640, 640, name='a "b" c'))
    assert agent.client.run().state == "healthy"
    agent.checks.clear()
    agent.reload()
    assert not agent.client.measurements().measurements


def test_measurements_stay_within_their_limit(agent, load):
    agent.start()
    for run in range(6):
        load.finds(
            {
                "outcome": "pass",
                "measurements": [{"name": f"{run}-{n}", "value": 1, "better": "lower"} for n in range(1100)],
            }
        )
        assert len(agent.client.test().measurements) == 1024
    db = sqlite3.connect(agent.state_dir / "state.db")
    (row,) = db.execute("SELECT json FROM measurements").fetchall()
    db.close()
    assert len(json.loads(row[0])["past"]) == 4096


@pytest.mark.skipif(not COMPILER, reason="needs a C compiler")
def test_another_model_is_no_outlier_however_a_script_names_it(agent):
    nvml = StandIn(agent.folder / "nvml", count=4)
    nvml.set(3, name="NVIDIA T400")
    spellings = {
        "address": lambda n: {"subject": nvml.subject(n)},
        "device": lambda n: {"subject": nvml.subject(n), "device": {"uuid": nvml.gpus[n]["uuid"]}},
        "uuid": lambda n: {"subject": f"gpu:{nvml.gpus[n]['uuid']}"},
        "index": lambda n: {"subject": f"gpu:{n}"},
    }
    for name, spell in spellings.items():
        agent.switch(name, groups=["deep"]).finds(*(f | spell(n) for n, f in enumerate(speeds(640, 500, 640, 20))))
    report = json.loads(run_alone(agent, "--json", **nvml.env).stdout)
    assert {(each["check"], each["value"]) for each in report["outliers"]} == {
        (name, 500) for name in ("address", "device", "uuid")
    }


class Bench:
    """A comparer with no agent, which is given a plug-in's findings."""

    def __init__(self, folder):
        self.host, self.stored = Host(folder), Measurements()
        self._comparer = Comparer(Ledger(policy.Plan("gpu017", {}), self.host), self.stored)

    def judge(self, name, findings):
        async def again():
            return [*map(sanitize, findings)]

        async def judge():
            return await self._comparer.judge(check, self.host, await again(), again)

        check = Check(groups=("deep",))
        check.identity = name
        return {each.subject: each.code or each.outcome for each in asyncio.run(judge()) if each.outcome != "pass"}


def gemm(slot, value, uuid=""):
    finding = replace(passed(f"gpu:0000:{slot:02x}:00"), device=Device(uuid or f"GPU-{slot}", product="H100"))
    return measured(finding, Measurement("gemm", value, better="higher"))


def test_a_replacement_that_is_tested_alone_is_compared_with_its_siblings(tmp_path):
    bench = Bench(tmp_path)
    assert not bench.judge("load", [gemm(slot, 640) for slot in range(4)])
    bench.host.workload = Workload(gpus=frozenset([SLOW]))
    assert bench.judge("load", [gemm(3, 500, "GPU-new")]) == {SLOW: "outlier"}


def test_an_outlier_whose_fault_is_gone_is_not_waited_for(tmp_path):
    bench = Bench(tmp_path)
    assert bench.judge("load", [gemm(slot, 500 if slot == 3 else 640) for slot in range(4)])
    assert not bench.judge("load", [passed("node")])
    assert not bench.stored.latest()


def test_a_check_that_makes_up_names_costs_no_other_its_past(tmp_path):
    bench = Bench(tmp_path)
    bench.judge("load", [gemm(3, 640)])
    for run in range(MAX_STORED // 1024 + 1):
        numbers = (Measurement(f"{run}-{n}", 1, better="lower") for n in range(1024))
        bench.judge("noisy", [measured(passed("node"), *numbers)])
    assert bench.judge("load", [gemm(3, 500)]) == {SLOW: "outlier"}


def test_too_few_are_not_compared(agent, load):
    load.finds(*speeds(640, 300))
    done = run_alone(agent)
    assert (done.returncode, load.runs) == (0, 1)
    assert "not compared" in done.stdout
