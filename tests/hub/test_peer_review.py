"""How `fleet test` judges a node's reports, and what an agent makes of one that is too large."""

from hubs import measured

from nodevet import model
from nodevet.agent.fleet.messages import encode_report
from nodevet.model import ActiveTestReport, Basis, Comparison, Norm, Outcome, Problem
from nodevet.policy import outliers, peer_review

NORMS = {outliers.group_of(measured(0)): Norm(100, 1, 3)}
PLACE = {"node": "gpu1", "check": "bench", "subject": "node"}


def report(measurement, *codes):
    return ActiveTestReport(
        nodes=("gpu1",),
        measurements=(measurement,),
        outliers=(measurement,) * (measurement.comparison is Comparison.OUTLIER),
        problems=tuple(Problem(**PLACE, outcome=Outcome.FAIL, code=code, message=code) for code in codes),
        passed=() if codes else (model.Tested(**PLACE),),
    )


def judged(value, comparison, expected=100, against=Basis.PEERS):
    return measured(value, comparison=comparison, expected=expected, against=against)


def conclude(first, second):
    first = peer_review.review(first, NORMS)
    assert peer_review.find_disputed(first, NORMS) == ("bench",)
    return peer_review.list_unconfirmed(peer_review.merge(first, second, NORMS))


def is_pass(result):
    return bool(result.passed) and not (result.found_fault or result.find_doubt())


def test_a_fluke_passes():
    assert is_pass(conclude(report(measured(70)), report(judged(99, Comparison.OK))))


def test_what_an_operator_has_accepted_passes():
    accepted = report(judged(70, Comparison.OK, 70, Basis.PAST))
    assert is_pass(conclude(accepted, accepted))


def test_a_suspect_that_no_agent_confirms_is_neither_a_fault_nor_a_pass():
    for second in (peer_review.not_tested("gpu1", "the node is silent"), report(measured(70))):
        result = conclude(report(measured(70)), second)
        assert not (result.found_fault or result.passed)
        assert "speed is 70 GB/s, expected 100" in result.untested[-1].reason


def test_an_outlier_among_stale_peers_is_tested_again():
    first = report(judged(100, Comparison.OUTLIER, expected=200), "outlier")
    assert is_pass(conclude(first, report(judged(100, Comparison.OK))))
    assert conclude(first, peer_review.not_tested("gpu1", "the node is silent")).outliers == first.outliers


def test_a_test_that_gave_a_wrong_answer_gets_no_second_chance():
    assert not peer_review.find_disputed(peer_review.review(report(measured(70), "wrong-answer"), NORMS), NORMS)


def test_without_the_norms_it_is_no_pass():
    assert "not compared with its peers" in peer_review.review(report(measured(70)), None).find_doubt().reason


def test_a_huge_report_fits_a_message_with_its_worst():
    fine = [measured(1, name=f"m{n}", setup="x" * 900) for n in range(1000)]
    message = encode_report(ActiveTestReport(measurements=(*fine, judged(70, Comparison.SUSPECT))))
    assert (message.ByteSize() < 1 << 20, message.measurements[0].value) == (True, 70)
    assert "did not fit" in message.untested[0].reason
