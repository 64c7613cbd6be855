"""Turns the probe's steps into one finding for each subject."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from nodevet.checks.active.base import measured
from nodevet.checks.base import failed, passed, skipped, unknown
from nodevet.checks.pytorch.peer_copies import attribute_rates
from nodevet.checks.pytorch.steps import ProbeRun, ProbeStep
from nodevet.checks.pytorch.wiring import GpuRoute
from nodevet.checks.vendor.cuda_errors import NCCL_BUG
from nodevet.config import Duration
from nodevet.model import Better, Device, Finding, Measurement, Outcome, Subject

WRONG_ANSWER = "wrong-answer"
_HARDWARE_ERROR = re.compile(r"uncorrectable (ECC|NVLink) error|GPU Hang|HW Exception|fallen off the bus", re.I)
# Plain kernels don't do this on a sound GPU. But a broken installation may, and then on every GPU.
_KERNEL_FAULT = re.compile(
    r"unspecified launch failure|illegal (memory access|instruction)|misaligned address|hardware stack error"
    r"|invalid program counter|Memory access fault by GPU|CUBLAS_STATUS_EXECUTION_FAILED",
    re.I,
)
_NO_CODE = re.compile(r"no kernel image is available|invalid device function", re.I)
_TOGETHER = ("peer_copy", "all_reduce")
_DOING = {
    "import": "importing PyTorch",
    "open": "opening it",
    "host_copy": "copying to and from the host",
    "memory": "testing its memory",
    "known_answer": "computing a known answer",
    "gemm": "running the GEMM",
    "all_reduce": "running the all-reduce",
}


class TestedDevice(NamedTuple):
    """What is known of a device before the probe runs."""

    device: Device | None = None
    setup: str = ""
    uplink: str = ""
    tolerance: float | None = None

    @property
    def model(self) -> str:
        return self.device.product if self.device else ""


def _find_fault(error: str, *, blames_kernels: bool) -> str | None:
    """The line of an error that shows bad hardware."""
    signs = (_HARDWARE_ERROR, _KERNEL_FAULT) if blames_kernels else (_HARDWARE_ERROR,)
    return next((line for line in error.splitlines() for sign in signs if sign.search(line)), None)


class ProbeResults:
    def __init__(
        self,
        run: ProbeRun,
        devices: Mapping[str, TestedDevice],
        routes: Mapping[tuple[str, str], GpuRoute],
        hang_after: Duration,
    ) -> None:
        self._run = run
        self._devices = devices
        self._routes = routes
        self._hang_after = hang_after
        self._facts = {each.subject: each.facts for each in run.steps if each.facts}
        self._problems: dict[str, Finding] = {}
        self._measurements: dict[str, list[Measurement]] = defaultdict(list)

    def findings(self) -> list[Finding]:
        self._judge_alone()
        self._judge_digests()
        self._judge_peer_copies()
        self._judge_all_reduce()
        worked = [each for each in self._run.steps if each.step not in ("import", "open")]
        loaded = {subject for each in worked for subject in (each.subject, each.peer)}
        for subject in self._devices:
            if why := self._run.cut_short or (subject not in loaded and "the other devices dropped out"):
                self._add(unknown(subject, f"{subject} was not fully tested: {why}"))
        together = [Subject.NODE] if len(self._facts) > 1 and not self._run.cut_short else []
        findings = []
        for subject in dict.fromkeys([*self._devices, *together, *self._problems, *self._measurements]):
            finding = measured(self._problems.get(subject) or passed(subject), *self._measurements.get(subject, ()))
            findings.append(replace(finding, device=self._devices.get(subject, TestedDevice()).device))
        return findings

    def _add(self, problem: Finding, evidence: str = "") -> None:
        """Keeps each subject's first failure, or else its first `unknown`."""
        known = self._problems.get(problem.subject)
        if not known or (known.outcome is Outcome.UNKNOWN and problem.outcome is Outcome.FAIL):
            self._problems[problem.subject] = replace(problem, evidence=evidence)

    def _steps(self, name: str) -> list[ProbeStep]:
        return [each for each in self._run.steps if each.step == name]

    def _setup(self, subject: str, *more: str) -> str:
        torch = self._facts.get(subject, {}).get("torch", "")
        return ", ".join(filter(None, (*more, f"torch {torch}", self._devices[subject].setup)))

    def _befell_all(self, subjects: Collection[str]) -> bool:
        return len(set(subjects)) == len(self._facts) > 1

    def _judge_alone(self) -> None:
        steps = [each for each in self._run.steps if each.step not in _TOGETHER and each.subject in self._devices]
        all_fault = self._befell_all([each.subject for each in steps if _KERNEL_FAULT.search(each.error)])
        none_repeats = self._befell_all([each.subject for each in self._steps("gemm") if each.wrong])
        # The first product loads the BLAS library, which may be broken, or may have to compile its kernels.
        none_computes = self._befell_all(
            [each.subject for each in self._steps("known_answer") if each.wrong or each.hung]
        )
        for step in steps:
            subject, doing = step.subject, _DOING.get(step.step, step.step)
            if step.wrong and step.step == "gemm" and none_repeats:
                self._add(unknown(subject, "no device repeats a product bit for bit, so this PyTorch probably can't"))
            elif step.step == "known_answer" and none_computes:
                what = step.wrong or "its first product took too long"
                self._add(unknown(subject, f"{subject}: {what}; no device did better, so check this PyTorch"))
            elif step.step == "open" and _NO_CODE.search(step.error):
                self._add(skipped("this PyTorch is not built for this model; set `python` to one that is", subject))
            elif step.wrong:
                self._add(failed(subject, WRONG_ANSWER, f"{subject}: {step.wrong}"))
            elif step.hung and (step.step == "import" or (step.step == "open" and not self._facts)):
                self._add(unknown(subject, f"{subject} was not tested: {doing} took too long; raise `hang_after`"))
            elif step.hung:
                self._add(failed(subject, "hung", f"{subject} gave no answer for {self._hang_after} while {doing}"))
            elif step.error:
                self._judge_error(subject, f"{subject}, while {doing}", step, blames_kernels=not all_fault)
            tested = self._devices[subject]
            setup = self._setup(subject, step.setup, tested.uplink if step.step == "host_copy" else "")
            unit = "TFLOP/s" if step.step == "gemm" else "GB/s"
            self._measurements[subject] += [
                Measurement(name, value, unit, Better.HIGHER, setup, tested.tolerance)
                for name, value in step.values.items()
            ]

    def _judge_error(self, subject: str, where: str, step: ProbeStep, *, blames_kernels: bool = True) -> None:
        if line := _find_fault(step.error, blames_kernels=blames_kernels):
            self._add(failed(subject, "device-error", f"{where}: {line}"), step.error)
        else:
            self._add(unknown(subject, f"could not test {where}: {' '.join(step.error.splitlines())}"), step.error)

    def _judge_digests(self) -> None:
        """Devices of one design that got the same inputs must give the same bits."""
        groups: dict[object, dict[str, str]] = defaultdict(dict)
        for step in self._steps("gemm"):
            if step.digest:
                design = self._devices[step.subject].model, self._facts[step.subject].get("units"), step.setup
                groups[design][step.subject] = step.digest
        for digests in groups.values():
            usual, count = Counter(digests.values()).most_common(1)[0]
            if 2 * count > len(digests):
                for subject in (subject for subject, digest in digests.items() if digest != usual):
                    message = f"{subject}: one product has other bits than on {count} siblings, which agree"
                    self._add(failed(subject, WRONG_ANSWER, message))
            elif count == 1 and len(digests) > 2:
                self._add(
                    unknown(Subject.NODE, "no two devices agree on a product's bits, so this PyTorch probably can't")
                )
            else:
                message = f"one product has different bits, and no majority tells which is right: {', '.join(digests)}"
                self._add(failed(Subject.NODE, WRONG_ANSWER, message))

    def _judge_peer_copies(self) -> None:
        copies = self._steps("peer_copy")
        if wrong := [each for each in copies if each.wrong]:
            common = set.intersection(*({each.subject, each.peer} for each in wrong))
            more = f" ({len(wrong)} of {len(copies)} copies were wrong)"
            message = f"a copy from {wrong[0].subject} to {wrong[0].peer} {wrong[0].wrong}{more}"
            self._add(failed(common.pop() if len(common) == 1 else Subject.NODE, WRONG_ANSWER, message))
        for step in copies:
            what = f"the copy from {step.subject} to {step.peer}"
            if step.hung:
                self._add(failed(Subject.NODE, "hung", f"{what} did not end within {self._hang_after}"))
            elif step.error:
                self._judge_error(Subject.NODE, what, step)
        if any(each.hung or each.error for each in copies):
            return  # with pairs missing, a device may be left with only a slow partner
        for subject, each in attribute_rates([each for each in copies if each.values], self._routes):
            tested = subject if subject in self._devices else copies[0].subject
            model = "" if subject in self._devices else self._devices[tested].model
            self._measurements[subject].append(replace(each, setup=self._setup(tested, each.setup, model)))

    def _judge_all_reduce(self) -> None:
        steps = self._steps("all_reduce")
        errors, hung = [each for each in steps if each.error], [each for each in steps if each.hung]
        wrong = [each for each in steps if each.wrong]
        # A fault on one rank breaks the others too, so it is named only if most of them did not see it themselves.
        faulty = [each for each in errors if _find_fault(each.error, blames_kernels=not NCCL_BUG.search(each.error))]
        for step in faulty or errors[:1]:
            subject = step.subject if faulty and 2 * len(faulty) <= len(steps) else Subject.NODE
            self._judge_error(subject, f"the all-reduce on {step.subject}", step, blames_kernels=bool(faulty))
        for step in () if errors else hung:
            subject = step.subject if 2 * len(hung) < len(steps) else Subject.NODE
            message = f"the all-reduce of {len(steps)} devices gave no answer for {self._hang_after}"
            self._add(failed(subject, "hung", message))
        explained = any(each.wrong for each in self._steps("peer_copy"))
        for step in wrong:
            if len(wrong) == 1 or 2 * len(wrong) < len(steps):
                self._add(failed(step.subject, WRONG_ANSWER, f"{step.subject}: {step.wrong}"))
            elif not explained:
                self._add(failed(Subject.NODE, WRONG_ANSWER, f"{step.wrong}, on {len(wrong)} of {len(steps)} devices"))
        if steps and all(each.values for each in steps) and not self._run.cut_short:
            tested, rates = self._devices[steps[0].subject], sorted(each.values["all_reduce"] for each in steps)
            routes = Counter(self._routes[a.subject, b.subject].name for a in steps for b in steps if a is not b)
            wiring = " + ".join(f"{count // 2} by {name}" for name, count in sorted(routes.items()))
            setup = self._setup(steps[0].subject, steps[0].setup, f"{len(steps)} x {tested.model or 'CPU'}", wiring)
            # On CPUs it measures mostly the scheduler, so it is only shown.
            better = Better.HIGHER if tested.device else None
            self._measurements[Subject.NODE].append(
                Measurement("all_reduce", rates[len(rates) // 2], "GB/s", better, setup)
            )
