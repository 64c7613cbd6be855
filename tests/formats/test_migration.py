"""Faults that 0.1.0 stored, of the kinds that its example files lack, under today's agent."""

import contextlib
import json
import shutil
import sqlite3
from pathlib import Path

import pytest

RELEASED = Path(__file__).parent / "0.1.0"
XID = "kernel xid-79 gpu:0000:5e:00"
LATER = "2999-01-01T00:00:00Z"


@pytest.fixture(params=["store", "mirror"])
def upgrade(request, agent, machine):
    """Starts the agent on the released record, once `edit` has changed it and its Xid."""

    def start(edit):
        with contextlib.closing(sqlite3.connect(shutil.copy(RELEASED / "state.db", agent.folder / "old.db"))) as db:
            stored = json.loads(db.execute("SELECT json FROM state").fetchone()[0])
            record = stored["record"]
            record |= {"cases": {XID: record["cases"][XID]}, "silences": {}, "maintenance": None, "spells": {}}
            edit(record, record["cases"][XID])
            with db:
                db.execute("UPDATE state SET json = ?", [json.dumps(stored)])
        if request.param == "store":
            agent.state_dir.mkdir()
            shutil.copy(agent.folder / "old.db", agent.state_dir / "state.db")
        else:
            agent.options["mirror"] = agent.folder / "mirror.json"
            agent.options["mirror"].write_text(json.dumps({"schema": 1, "node": "gpu017", "record": record}))
        machine.write("/proc/sys/kernel/random/boot_id", record["boot_id"])
        return agent.start().verdict()

    machine.write("/var/log/kern.log", "")
    agent.options["root"] = machine.root
    agent.check("kernel", "kernel_log", path="/var/log/kern.log")
    return start


@pytest.mark.parametrize("more", [{}, {"admits_jobs": True}], ids=["released", "with a reservation"])
def test_a_maintenance_becomes_a_hold(upgrade, more):
    fields = {"until": LATER, "by": "root", "reason": "new firmware", **more}
    verdict = upgrade(lambda record, case: record.update(maintenance=fields, cases={}))
    (hold,) = verdict.holds
    assert (hold.kind, hold.until.year, hold.by, hold.reason) == ("maintenance", 2999, "root", "new firmware")
    assert (verdict.maintenance.until, verdict.maintenance.admits_jobs) == (hold.until, bool(more))


def test_an_xid_that_was_stored_as_a_warning_is_critical_again(upgrade):
    verdict = upgrade(lambda record, case: case["fault"].update(severity="warning"))
    assert (verdict.state, verdict.remedy) == ("unhealthy", "reboot")


def test_a_fault_that_outlived_its_repairs_still_waits_for_an_operator(upgrade):
    fault = upgrade(lambda record, case: case["fault"].update(remedy="investigate", clears_on="operator")).faults[0]
    assert (fault.severity, fault.clears_on) == ("critical", "operator")


def test_a_corrupt_file_system_now_outlasts_a_reboot(upgrade, agent, machine):
    about = {"subject": "fs:sdb1", "code": "fs-corrupt", "remedy": "investigate"}
    upgrade(lambda record, case: case["fault"].update(about))
    agent.stop()
    machine.reboot()
    assert [fault.code for fault in agent.start().verdict().faults] == ["fs-corrupt"]


def test_an_nhc_fault_and_its_silence_move_to_the_new_name(upgrade, agent):
    old = "nhc.cmd_status-test-e-hunter2"

    def edit(record, case):
        about = {"subject": "node", "code": "nhc-failed", "remedy": "replace", "clears_on": "replacement"}
        case["fault"] |= about | {"check": old, "message": "test -e /hunter2 returned 1", "evidence": ""}
        case["occurrence"] = None
        record["silences"] = {old: {"check": old, "until": LATER, "by": "root", "reason": ""}}

    (agent.folder / "nhc.conf").write_text("* || check_cmd_status test ! -e /hunter2\n")
    agent.check("nhc", "nhc", path=agent.folder / "nhc.conf")
    verdict = upgrade(edit)
    (fault,) = (fault for fault in verdict.faults if fault.code == "nhc-failed")
    assert fault.check in [check.name for check in verdict.checks] and fault.silenced
    assert "hunter2" in fault.evidence and "hunter2" not in fault.check + fault.message
