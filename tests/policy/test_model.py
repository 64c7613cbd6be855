"""The policy against a small model of what is physically broken: nothing is forgotten, and nothing cleared returns.

The model knows what happened to the hardware, and which check was looking. It shares no logic with the policy.
It fails on the policy of 0.1.0; to see that, run it with `PYTHONPATH` set to the `src` of that release.
"""

import itertools
from collections import Counter
from dataclasses import dataclass, field
from datetime import timedelta

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule
from timeline import GPU0, GPU1, Node, fail, ok, terms

from nodevet.checks.kernel.interpreter import Interpreter, InterpreterState
from nodevet.checks.kernel.rules import Rules
from nodevet.model import Mode, Severity

RULES = Rules.load()
LINES = {
    "xid-48": "NVRM: Xid (PCI:{}): 48, An uncorrectable double bit error (DBE) has been detected",  # until a reset
    "xid-79": "NVRM: Xid (PCI:{}): 79, GPU has fallen off the bus.",  # until a reboot
    "xid-64": "NVRM: Xid (PCI:{}): 64, Row Remapper Error: (0x0000000000000000) - All reserved rows are remapped",
    "fs-corrupt": "XFS (sdb1): Corruption detected. Unmount and run xfs_repair",  # until an operator says so
}
POLLED = {"port": ("ib:mlx5_0/1", "port-down"), "diag": ("node", "diag-failed")}
ROLES = ["kmsg", "syslog", "nvml", "port", "diag"]
slots, roles = st.sampled_from([GPU0, GPU1]), st.sampled_from(ROLES)


@dataclass
class Check:
    name: str
    enabled: bool = True
    has_looked: bool = True  # since it was last disabled; maintenance can put that off
    severity: Severity = Severity.CRITICAL
    mode: Mode = Mode.ENFORCE
    silenced_until: object = None
    unread: list = field(default_factory=list)  # of a log: the second, the line and the damage that it tells of


class BrokenHardware(RuleBasedStateMachine):
    """Damage is a code and a place. The place of a worn-out GPU is its UUID, and of all else a subject."""

    def __init__(self):
        super().__init__()
        self.numbers = itertools.count()
        self.checks = {role: Check(role) for role in ROLES}
        self.checks["syslog"].enabled = False
        self.gpus, self.shelf = {GPU0: "GPU-a", GPU1: "GPU-b"}, ["GPU-c"]
        self.broken = set()
        self.seen_by = {}  # damage that the node must know of, and the roles that saw it
        self.recovering = set()  # subjects and codes that are mended, but may still wait for evidence
        self.repairs = Counter()
        self.maintenance_until = None
        self.node = Node()
        self.reload()
        self.look()

    def place(self, damage):
        """Where it is now, as a subject and a code. None for a GPU on the shelf."""
        where, code = damage
        if code == "xid-64":
            where = next((slot for slot, uuid in self.gpus.items() if uuid == where), None)
        return where and (where, code)

    def mend(self, damage):
        self.broken.discard(damage)
        if self.seen_by.pop(damage, None):
            self.recovering.add(self.place(damage))

    def lasts(self, until):
        return bool(until and until > self.node.now.time)

    def reload(self):
        groups = {"kmsg": ("logs",), "syslog": ("logs",), "diag": ("deep",)}
        checks = {
            check.name: terms(source=role, groups=groups.get(role, ("host",)), severity=check.severity, mode=check.mode)
            for role, check in self.checks.items()
            if check.enabled
        }
        self.node.reloads(**checks)
        self.read_logs()

    def sees(self, role, *findings):
        if self.checks[role].enabled:
            self.node.sees(self.checks[role].name, *findings)

    def findings(self, second, line):
        time = self.node.now.time - timedelta(seconds=self.node.second - second)
        return Interpreter(RULES, InterpreterState()).read(line, second, time)

    def read_logs(self):
        for role in (role for role in ("kmsg", "syslog") if self.checks[role].enabled):
            unread, self.checks[role].unread = self.checks[role].unread, []
            self.sees(role, *(each for second, line, _ in unread for each in self.findings(second, line)), ok())
            for damage in (damage for _, _, damage in unread if damage):
                self.seen_by.setdefault(damage, set()).add(role)

    def poll(self, role):
        damage = POLLED[role]
        if self.checks[role].enabled and (role == "diag" or not self.lasts(self.maintenance_until)):
            self.checks[role].has_looked = True
            self.sees(role, fail(*damage) if damage in self.broken else ok(damage[0]))
            if damage in self.broken:
                self.seen_by[damage] = {role}

    def poll_gpus(self, reset=""):
        self.sees("nvml", *(ok(slot, uuid=uuid, reset=slot == reset) for slot, uuid in self.gpus.items()))

    def pass_time(self, seconds):
        self.node.at(self.node.second + seconds).waits()
        for check in self.checks.values():
            check.silenced_until = check.silenced_until if self.lasts(check.silenced_until) else None
        self.maintenance_until = self.maintenance_until if self.lasts(self.maintenance_until) else None

    @rule(slot=slots, code=st.sampled_from(list(LINES)), nvml_too=st.booleans())
    def log_an_error(self, slot, code, nvml_too):
        damage = {"xid-64": self.gpus[slot], "fs-corrupt": "fs:sdb1"}.get(code, slot), code
        if self.repairs[damage] >= 2:  # a fault that keeps returning is handed to an operator, which has its own tests
            return
        self.pass_time(1)
        self.broken.add(damage)
        line = LINES[code].format(slot.removeprefix("gpu:"))
        for role in ("kmsg", "syslog"):
            # A reset leaves no line, so no policy could judge an Xid 48 that it reads only afterwards.
            if self.checks[role].enabled or code != "xid-48":
                self.checks[role].unread.append((self.node.second, line, damage))
        self.read_logs()
        if nvml_too and code != "fs-corrupt":
            self.sees("nvml", *self.findings(self.node.second, line), *(ok(s, uuid=u) for s, u in self.gpus.items()))
            self.seen_by.setdefault(damage, set()).add("nvml")

    @rule(role=st.sampled_from(list(POLLED)), breaks=st.booleans())
    def break_or_mend_a_part(self, role, breaks):
        (self.broken.add if breaks else self.mend)(POLLED[role])
        self.pass_time(30)
        self.poll(role)

    @rule()
    def look(self):
        self.pass_time(30)
        self.read_logs()
        self.poll_gpus()
        self.poll("port")
        self.poll("diag")

    @rule(slot=slots)
    def reset_a_gpu(self, slot):
        self.repairs[slot, "xid-48"] += 1
        self.mend((slot, "xid-48"))
        self.poll_gpus(reset=slot)

    @rule(work=st.sampled_from(["nothing", "swap the GPUs", "replace a GPU"]), slot=slots)
    def reboot(self, work, slot):
        for damage in itertools.product(self.gpus, ("xid-48", "xid-79")):
            self.repairs[damage] += 1
            self.mend(damage)
        for check in self.checks.values():
            check.unread = []
        if work != "nothing":
            self.recovering |= {self.place(damage) for damage in self.seen_by if damage[1] == "xid-64"}
        if work == "swap the GPUs":
            self.gpus = {GPU0: self.gpus[GPU1], GPU1: self.gpus[GPU0]}
        elif work == "replace a GPU":  # sooner or later with one that was taken out before
            self.shelf.append(self.gpus[slot])
            self.gpus[slot] = self.shelf.pop(0)
            self.recovering.add((slot, "part-replaced"))
        self.node.at(self.node.second + 300).reboots()
        self.pass_time(1)
        self.poll_gpus()

    @rule()
    def restart_the_agent(self):
        self.node.restarts()

    @rule(seconds=st.sampled_from([3600, -3600, 400 * 86400, -400 * 86400]))
    def step_the_clock(self, seconds):
        self.node.skew += seconds
        self.pass_time(1)

    @rule(role=roles)
    def rename(self, role):
        self.checks[role].name = f"{role}-{next(self.numbers)}"
        self.reload()

    @rule(role=roles, severity=st.sampled_from(Severity), mode=st.sampled_from(Mode))
    def reconfigure(self, role, severity, mode):
        self.checks[role].severity, self.checks[role].mode = severity, mode
        self.reload()

    @rule(role=st.sampled_from(["kmsg", "syslog", "port", "diag"]))
    def disable_or_enable(self, role):
        check = self.checks[role]
        check.enabled = not check.enabled
        check.has_looked = check.enabled and role == "diag"  # a deep check's last word stands
        self.reload()
        if role == "port":  # the agent runs a new quick check at once
            self.poll(role)

    @rule(role=roles, seconds=st.sampled_from([0, 100, 7200]))
    def silence(self, role, seconds):
        if self.checks[role].enabled:
            self.node.silences(self.checks[role].name, seconds)
            self.checks[role].silenced_until = self.node.now.time + timedelta(seconds=seconds) if seconds else None

    @rule(seconds=st.sampled_from([0, 100, 7200]))
    def maintain(self, seconds):
        self.node.maintains(seconds)
        self.maintenance_until = self.node.now.time + timedelta(seconds=seconds) if seconds else None

    @rule(code=st.sampled_from(["", *LINES, "port-down", "diag-failed"]))
    def clear(self, code):
        chosen = [damage for damage in self.seen_by if self.place(damage) and code in ("", damage[1])]
        if code and not any(fault.code == code for fault in self.node.verdict.faults):
            return
        self.pass_time(1)
        self.node.clears(*filter(None, [code]))
        self.recovering = {each for each in self.recovering if each and code not in ("", each[1])}
        for damage in chosen:
            del self.seen_by[damage]
            if damage[1] in LINES:  # the operator's word is all the evidence that there is
                self.broken.discard(damage)
            for check in self.checks.values():
                check.unread = [(second, line, None if told == damage else told) for second, line, told in check.unread]

    @rule()
    def change_everything_back(self):
        """Under the default configuration, and after a good look, the faults are exactly what is broken."""
        for role, check in self.checks.items():
            check.has_looked |= role == "diag"
            check.enabled, check.severity, check.mode = True, Severity.CRITICAL, Mode.ENFORCE
            self.reload()
            self.silence(role, 0)
        self.maintain(0)
        if POLLED["diag"] not in self.broken:  # else a repair is never verified
            self.recovering.clear()
        for _ in range(32):  # the longest probation
            self.look()
            if self.open_faults - self.recovering <= self.must_be_known:
                break
        assert self.must_be_known <= self.open_faults <= self.must_be_known | self.recovering
        assert self.node.may_start() == (not self.must_be_known)

    teardown = change_everything_back

    @property
    def open_faults(self):
        return {(fault.subject, fault.code) for fault in self.node.verdict.faults}

    @property
    def must_be_known(self):
        return {place for place in map(self.place, self.seen_by) if place}

    @invariant()
    def nothing_broken_is_forgotten(self):
        faults = {(fault.subject, fault.code): fault for fault in self.node.verdict.faults}
        for damage, seen_by in self.seen_by.items():
            place, checks = self.place(damage), [self.checks[role] for role in seen_by]
            if not place or (damage[1] not in LINES and not checks[0].has_looked):
                continue
            assert place in faults
            strict = [c for c in checks if c.enabled and (c.severity, c.mode) == (Severity.CRITICAL, Mode.ENFORCE)]
            if any(not self.lasts(check.silenced_until) for check in strict):
                assert faults[place].stops_work and not self.node.may_start([place[0]] if "gpu" in place[0] else [])

    @invariant()
    def nothing_cleared_returns(self):
        assert self.open_faults <= self.must_be_known | self.recovering

    @invariant()
    def a_silence_holds(self):
        for fault in self.node.verdict.faults:
            check = next((check for check in self.checks.values() if check.name == fault.check), None)
            assert not (check and check.enabled) or fault.silenced == self.lasts(check.silenced_until)


TestBrokenHardware = BrokenHardware.TestCase
TestBrokenHardware.settings = settings(
    max_examples=150, stateful_step_count=30, derandomize=True, database=None, deadline=None, phases=[Phase.generate]
)
