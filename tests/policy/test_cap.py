"""Which faults the hub's cap applies to, and the node's side of it."""

import re
from pathlib import Path

import pytest
from msgspec.structs import replace
from timeline import GPU0, Node, fail, logged, ok, terms, warn

from nodevet import policy
from nodevet.agent import settings
from nodevet.checks.kernel.rules import Rules
from nodevet.checks.kernel.xids import judge_xid
from nodevet.model import Remedy
from nodevet.policy import cap, proof
from nodevet.policy.codes import CodeTable


def with_cap(**checks):
    node = Node(**checks)
    node.plan = replace(node.plan, has_hub=True)
    for name in checks:
        node.sees(name, ok())
    node.apply(cap.announce, 15.0)
    return node


@pytest.mark.parametrize(
    ("kind", "found", "options", "cappable"),
    [
        ("gpu", fail(GPU0, "gpu-lost", "reboot"), {}, False),
        ("gpu", fail(GPU0, "gpu-missing"), {}, False),
        ("gpu", fail(GPU0, "ecc-uncorrected", "reset_gpu"), {"remedy": Remedy.INVESTIGATE}, False),
        ("gpu", fail(GPU0, "nvlink-down", lost=True), {}, False),
        ("gpu", fail(GPU0, "nvlink-down"), {}, True),  # the site's `nvlinks`
        ("gpu", fail("node", "gpu-count"), {"remedy": Remedy.REPLACE}, True),
        ("gpu", fail("node", "driver-version"), {}, True),
        ("gpu", fail(GPU0, "gpu-hung"), {}, True),  # the site's `timeout`
        ("gpu", warn(GPU0, "xid-63"), {"codes": CodeTable.parse({"xid-63": "critical"})}, True),
        ("gpu", warn(GPU0, "gpu-missing"), {"codes": CodeTable.parse({"gpu-missing": "critical"})}, True),
        ("drive", fail("disk:sda", "drive-failing", "replace"), {}, False),
        ("edac", fail("memory:mc0", "memory-uncorrected"), {}, False),
        ("pcie", fail("pci:0000:3b:00.0", "pcie-fatal"), {}, False),
        ("pcie", fail("node", "pcie-missing"), {}, True),
        ("pytorch", fail(GPU0, "wrong-answer"), {}, False),
        ("pytorch", fail(GPU0, "outlier"), {}, True),
        ("dcgmi", fail("node", "cuda-error", "reset_gpu"), {}, False),
        ("dcgmi", fail("node", "cuda-error"), {"remedy": Remedy.REBOOT}, True),
        ("mount", fail("mount:/home", "mount-hung"), {}, True),
        ("script", fail(GPU0, "xid-79", "replace"), {}, True),
        ("nhc", fail(GPU0, "gpu-missing"), {}, True),
        ("script", fail(), {"cap": False}, False),
    ],
)
def test_what_proves_broken_hardware(kind, found, options, cappable):
    node = with_cap(probe=terms(source=f"{kind} digest", **options))
    assert node.sees("probe", found) == ("degraded" if cappable else "unhealthy")
    assert [(fault.cappable, fault.capped) for fault in node.verdict.faults] == [(cappable, cappable)]


def test_every_proof_is_a_code_that_a_kind_gives():
    pinned = (Path(__file__).parents[1] / "interface/pinned/codes.txt").read_text()
    assert set(re.findall(r": (\S+)", pinned)) >= proof.PROOFS | proof.PROOFS_IF_LOST | proof.PROOFS_IF_REPAIRED


def test_a_sites_own_kernel_rules_prove_nothing(tmp_path):
    (rules_file := tmp_path / "rules.toml").write_text(
        '[rules.mine]\npattern = "oh dear"\ncode = "gpu-lost"\nmessage = "a [site] says so"\n'
        '[rules.memory-uncorrected]\nremedy = "reboot"\n'
        '[xids.13]\nseverity = "critical"\n[xids.79]\nremedy = "replace"\n[xids.default]\nseverity = "critical"\n'
    )
    (config := tmp_path / "nodevet.toml").write_text('[checks.kernel]\nrules = ["rules.toml"]\n')
    known, rules, now = settings.load(config).plan.known_checks, Rules.load([rules_file]), Node().now.time

    def proves(name):
        rule = rules.rules[name]
        return proof.proves_hardware(rule.finding("node", rule.code, rule.message, now, "", False), known["kernel"])

    assert [proves(name) for name in ("mine", "gpu-lost", "memory-uncorrected", "kernel-oops")] == [0, 1, 1, 0]
    for check in "kernel", "gpu":
        xids = [judge_xid(rules, GPU0, number, now) for number in (13, 79, 119, 9999)]
        assert [proof.proves_hardware(xid, known[check]) for xid in xids] == [False, True, True, False]


def test_a_capped_node_goes_out_for_a_proof_or_an_operator_and_stays_capped_over_a_boot():
    node = with_cap(probe=terms(source="script"), kernel=terms(source="kernel_log"))
    node.sees("probe", fail())
    assert node.apply(cap.keep_in, "the cap is reached") == "degraded"
    assert node.verdict.reason == "node broken; kept in service: the cap is reached"
    assert (node.verdict.is_capped, node.verdict.would_drain, node.verdict.would_be) == (True, False, "unhealthy")
    assert not policy.evictions(node.verdict) and policy.may_start(node.verdict)

    assert node.sees("kernel", logged(node, fail(GPU0, "xid-79", "reboot"))) == "unhealthy"
    assert node.events[-1].message == "no longer kept in service: xid-79 is never capped"
    assert node.apply(cap.keep_in, "a late answer") == "unhealthy"
    node.apply(policy.clear, ("xid-79",), "ops", "mended")
    assert node.apply(cap.keep_in, "the cap is reached") == "degraded"

    node.plan = replace(node.plan, boot_grace=300)
    node.at(100).reboots()
    node.sees("kernel", ok())
    assert node.sees("probe", fail()) == "degraded"
    assert node.apply(policy.report, fail(code="smoke"), "ops") == "unhealthy"


def test_a_node_that_stays_in_service_keeps_hearing_nvmls_xids():
    node = with_cap(probe=terms(source="script"))
    node.sees("probe", fail(GPU0, "slow", "reset_gpu"))
    node.apply(cap.keep_in, "the cap is reached")
    assert not policy.reset_wanted(node.record, node.plan)
    node.apply(cap.let_out, "the hub lets it go out")
    assert policy.reset_wanted(node.record, node.plan)
    node.silences("probe", 60, code="slow")
    assert not policy.reset_wanted(node.record, node.plan)


@pytest.mark.parametrize("how", ["the hub", "the node"])
def test_the_cap_ends_when_it_is_no_longer_configured(how):
    node = with_cap(probe=terms(source="script"))
    node.sees("probe", fail())
    node.apply(cap.keep_in, "the cap is reached")
    node.plan = replace(node.plan, has_hub=how == "the hub")
    assert (node.apply(cap.announce, 0.0) if how == "the hub" else node.waits()) == "unhealthy"
    assert node.events[-1].code == "uncapped"
