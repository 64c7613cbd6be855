from datetime import timedelta

import pytest
from msgspec.structs import replace
from timeline import GPU0, GPU1, START, Node, fail, logged, ok, terms, unknown, warn

from nodevet import policy
from nodevet.model import Culprit
from nodevet.policy.blame import blame
from nodevet.policy.codes import CodeTable

HOUR = 3600


def answer(node, since, until=None, gpus=None):
    """By the node's wall clock, as it is set now."""
    span = [None if second is None else START + timedelta(seconds=second + node.skew) for second in (since, until)]
    now = max(node.now.time, span[1] or span[0])
    return blame(node.record, node.plan, node.verdict, *span, gpus, now)


def culprit(node, since, until=None, gpus=None):
    return answer(node, since, until, gpus).culprit


def stops(node):
    node.record = policy.mark_watching(node.record, node.now, stopping=True)


def xid_79(node):
    return logged(node, fail(GPU0, "xid-79", "reboot"))


def contained(node, culprit=Culprit.NODE):
    return logged(node, warn(GPU0, "xid-94", remedy="restart_job"), culprit=culprit, job_causes=("xid-137",))


@pytest.mark.parametrize(
    ("since", "until", "expected"),
    [(0, 99, "job"), (0, 100, "node"), (150, 160, "node"), (199, 300, "node"), (200, 300, "job"), (-5, 50, "unknown")],
)
def test_only_an_overlap_counts(since, until, expected):
    node = Node(disk=terms())
    node.at(0).sees("disk", ok())
    node.at(100).sees("disk", fail())
    node.at(200).sees("disk", ok())
    assert culprit(node, since, until) == expected


def test_a_shared_fault_is_told_apart_and_a_silenced_one_leaves_a_doubt():
    node = Node(nfs=terms(shared=True))
    node.at(0).sees("nfs", fail())
    node.at(100).silences("nfs", 1000)
    assert (culprit(node, 0, 50), culprit(node, 100, 200)) == ("shared", "unknown")
    assert "a silenced fault overlapped it: nfs" in answer(node, 100, 200).reason


def test_it_cannot_tell_beyond_its_memory_and_no_storm_hides_another_checks_fault():
    node = Node(disk=terms())
    node.at(0).sees("disk", ok())
    node.at(50).sees("disk", fail())
    node.at(60).sees("disk", ok())
    for second in range(200, 500, 2):
        node.at(second).reports(fail())
        node.at(second + 1).clears()
    assert [culprit(node, *span) for span in ((40, 55), (210, 220), (500, 510))] == ["node", "unknown", "job"]


@pytest.mark.parametrize("skews", [[-90], [-400 * 86400], [90], [3600, 0], [-3600, 0]])
def test_a_clock_that_is_set_changes_no_blame(skews):
    node = Node(disk=terms())
    node.at(0).sees("disk", ok())
    node.at(100).sees("disk", fail())
    node.at(200).sees("disk", ok())
    for skew in skews:
        node.skew = skew
        node.at(300).restarts()
    assert [culprit(node, since, since + 40) for since in (10, 180, 210)] == ["job", "node", "job"]


@pytest.mark.parametrize("skews", [[-50 * 365 * 86400], [-250], [250], [0, 3600]])
def test_a_later_boots_clock_leaves_earlier_faults_where_they_were(skews):
    node = Node(disk=terms())
    node.at(0).sees("disk", ok())
    node.at(100).sees("disk", fail())
    node.at(200).sees("disk", ok())
    node.skew = skews[0]
    node.at(300).reboots()
    for skew in [*skews[1:], 0]:
        node.skew = skew
        node.at(500).sees("disk", ok())
    assert [culprit(node, since, since + 40) for since in (10, 180, 350)] == ["job", "node", "job"]


def test_a_fault_of_a_boot_whose_clock_was_ahead_overlaps_no_later_job():
    node = Node(disk=terms())
    node.at(0).sees("disk", ok())
    node.skew = 86400
    node.at(100).sees("disk", fail())
    node.at(200).sees("disk", ok())
    node.skew = 0
    node.at(300).reboots()
    node.at(400).sees("disk", ok())
    assert culprit(node, 350) == "job"


@pytest.mark.parametrize("later_boots", [0, 3])
@pytest.mark.parametrize("clean", [False, True])
@pytest.mark.parametrize(
    ("since", "until", "expected"),
    [
        (100, 500, "job"),  # the agent was seen to live long after it
        (100, 950, "unknown"),  # what took the node down may have ended it
        (100, 1500, "unknown"),
        (1200, 1500, "unknown"),
        (100, 2100, "node"),
        (100, 2000 + HOUR, "unknown"),  # it has not died of the reboot, if that is when it ended
        (2100, 2200, "job"),
    ],
)
def test_a_time_before_a_reboot(since, until, expected, clean, later_boots):
    node = Node(disk=terms())
    node.at(0).sees("disk", ok())
    node.at(1000).silences("disk", 1)  # any event is a sign of life
    if clean:
        stops(node)
    node.at(2000).reboots()
    for boot in range(1, later_boots + 1):
        node.at(boot * 10 * HOUR).silences("disk", 1)
        node.at(boot * 10 * HOUR + 100).reboots()
    assert culprit(node, since, until) == expected


@pytest.mark.parametrize(("clean", "expected"), [(False, "node"), (True, "unknown")])
def test_a_job_that_began_after_a_clean_stop_may_have_woken_the_node(clean, expected):
    node = Node()
    node.at(0).waits()
    if clean:
        stops(node.at(100))
    node.at(2000).reboots()
    assert culprit(node, 1900, 2100) == expected


def test_an_uptime_that_goes_on_over_a_reboot_clears_nobody():
    node = Node(disk=terms())
    node.at(0).sees("disk", ok())
    node.at(100).sees("disk", fail())
    node.at(200).sees("disk", ok())
    node.boots += 1
    node.at(300).restarts()
    assert [culprit(node, *span) for span in ((150, 160), (210, 220), (310, 320))] == ["node", "unknown", "job"]


@pytest.mark.parametrize(("back", "expected"), [(130, "job"), (400, "unknown")])
def test_an_agent_that_was_away_for_long_cannot_tell(back, expected):
    node = Node()
    node.at(0).waits()
    stops(node.at(100))
    node.at(back).apply(policy.resume)
    assert [culprit(node, *span) for span in ((10, 90), (90, 410), (90, HOUR))] == ["job", expected, "job"]


def test_what_an_earlier_release_recorded_clears_nobody():
    node = Node()
    node.at(0).waits()
    node.record = replace(node.record, watched_until=None)
    node.at(100).apply(policy.resume)
    assert (culprit(node, 10, 50), culprit(node, 110, 150)) == ("unknown", "job")


def test_a_check_that_could_not_tell_when_the_job_ended_leaves_a_doubt_later_too():
    node = Node(disk=terms(mode="observe"))
    node.at(0).sees("disk", ok())
    node.at(100).sees("disk", unknown())
    assert culprit(node, 50) == "unknown"
    node.at(200).sees("disk", ok())
    assert [culprit(node, 50, until) for until in (90, 150, 250)] == ["job", "unknown", "job"]


def test_maintenance_hides_no_fault_and_clears_no_node():
    node = Node(kernel=terms())
    node.at(0).sees("kernel", ok())
    node.at(100).maintains(900)
    node.at(200).sees("kernel", logged(node, fail(GPU1, "gone", "reboot"), maintenance_causes=True))
    node.at(500).sees("kernel", xid_79(node))
    node.at(1100).sees("kernel", ok())
    spans = (10, 90), (110, 190), (190, 210), (300, 400), (490, 510)
    assert [culprit(node, *span) for span in spans] == ["job", "unknown", "node", "unknown", "node"]
    assert [event.culprit for event in node.events if event.code == "gone"] == ["node"]  # for the hub


@pytest.mark.parametrize(("agent", "check"), [("observe", "enforce"), ("enforce", "observe")])
def test_observe_mode_changes_nothing_that_is_said(agent, check):
    observing, enforcing = Node(mode=agent, kernel=terms(mode=check)), Node(kernel=terms())
    for node in observing, enforcing:
        node.at(0).sees("kernel", ok())
        node.at(100).sees("kernel", xid_79(node))
    seen, usual = answer(observing, 50), answer(enforcing, 50)
    assert (usual.culprit, usual.nodes, usual.faults[0].observed) == ("node", ("gpu017",), False)
    assert seen == replace(usual, faults=(replace(usual.faults[0], observed=True),))


@pytest.mark.parametrize("lowered", [{"severity": "warning"}, {"codes": CodeTable.parse({"xid-79": "warning"})}])
def test_broken_hardware_that_only_warns_leaves_a_doubt(lowered):
    node = Node(kernel=terms(**lowered))
    node.at(0).sees("kernel", ok())
    node.at(100).sees("kernel", xid_79(node))
    said = answer(node, 50)
    assert (said.culprit, said.faults, "xid-79" in said.reason) == ("unknown", (), True)


def test_a_poll_that_only_warns_is_mentioned():
    node = Node(load=terms(severity="warning"))
    node.at(0).sees("load", fail())
    assert (culprit(node, 10), answer(node, 10).reason[:35]) == ("job", "only a warning overlapped it: load:")


@pytest.mark.parametrize("codes", [{}, {"xid-94": "warning"}])
def test_a_contained_error_is_blamed_only_for_the_job_that_it_hit(codes):
    node = Node(kernel=terms(codes=CodeTable.parse(codes)))
    node.at(0).sees("kernel", ok())
    for _ in range(300):
        node.at(100.5).sees("kernel", contained(node))
    node.at(105.5).sees("kernel", contained(node))
    assert node.may_start() and len(answer(node, 50, 101).faults) == 1
    jobs = (50, 101, [GPU0]), (50, 101, [GPU1]), (101, 105, [GPU0]), (105, None, [GPU0]), (106, None, [GPU0])
    assert [culprit(node, *job) for job in jobs] == ["node", "job", "job", "node", "job"]


def test_a_contained_error_that_a_jobs_bug_gives_is_that_jobs():
    node = Node(kernel=terms())
    node.at(0).sees("kernel", ok())
    node.at(100).sees("kernel", logged(node, warn(GPU1, "xid-137", remedy="restart_job")), contained(node))
    assert culprit(node, 50) == "job"


@pytest.mark.parametrize("whose", ["shared", "unknown"])
def test_a_rule_says_whose_fault_its_error_is(whose):
    node = Node(kernel=terms())
    node.at(0).sees("kernel", ok())
    node.at(100).sees("kernel", contained(node, Culprit(whose)))
    assert culprit(node, 50) == whose


@pytest.mark.parametrize("shared", [False, True])
def test_a_fault_that_ended_over_35_minutes_before_the_job_is_only_mentioned(shared):
    node = Node(nfs=terms(shared=shared), disk=terms())
    node.at(0).sees("nfs", ok())
    node.at(100).sees("nfs", fail())
    node.at(101).sees("nfs", ok())
    assert culprit(node, 50, 101 + 35 * 60) == ("shared" if shared else "node")
    for said in answer(node, 50, 102 + 35 * 60), answer(node.at(HOUR), 50):
        assert (said.culprit, said.faults, said.nodes, "nfs: node broken" in said.reason) == ("job", (), (), True)
    node.sees("disk", fail())
    said = answer(node, 50)
    assert (said.culprit, [each.check for each in said.faults], "nfs:" in said.reason) == ("node", ["disk"], True)
    assert "shared with other nodes" not in said.reason


def test_an_idle_node_has_nothing_new_to_store():
    node = Node(disk=terms(), blind=terms())
    records = []
    for second in (0, 30, HOUR):
        node.at(second).sees("disk", ok())
        node.sees("blind", unknown())
        records.append(node.record.durable())
    assert records[0] == records[1] == records[2]
