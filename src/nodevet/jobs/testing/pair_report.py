"""Puts the result of a search in pairs into words, as a report."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime

from nodevet.checks.pytorch.pair_process import EndResult
from nodevet.config.hosts import fold
from nodevet.jobs.testing.ordering import list_broken
from nodevet.jobs.testing.orders import PairLink
from nodevet.jobs.testing.pairs import PairRounds
from nodevet.jobs.testing.rating import NO_NODE, Ratings
from nodevet.model import (
    ActiveTestReport,
    Basis,
    Better,
    ComparedMeasurement,
    Comparison,
    Finding,
    Outcome,
    Problem,
    Remedy,
    Subject,
    Tested,
    one_line,
)
from nodevet.policy.outliers import OUTLIER, format_value
from nodevet.policy.pairing import PairingDecision
from nodevet.policy.pairing_trials import PairOutcome, Trial

UNDECIDED = "undecided"
_HAPPENED = {
    PairOutcome.WRONG: "gave a wrong answer",
    PairOutcome.HUNG: "hung",
    PairOutcome.UNCONNECTED: "could not connect",
}


def report_pairs(
    rounds: PairRounds, decision: PairingDecision, leaves: Mapping[str, str], ratings: Ratings
) -> ActiveTestReport:
    link, problems = rounds.link, list[Problem]()
    for node, proof in decision.nodes.items():
        partners = fold({each for trial in proof for each in trial.pair} - {node})
        where = f"with each of {partners}, which pass with others"
        problems += ratings.rate(node, link.check, [_finding(link, link.subject, proof, decision.expected, where)])
    shared = list(_find_shared(link, decision, leaves))

    doubts = {node: f"in pairs: {why}" for node, why in rounds.broken.items()}
    notes = []
    if undecided := decision.undecided:
        involved = sorted({node for trial in undecided for node in trial.pair})
        why = _explain_undecided(rounds, decision)
        finding = _finding(link, link.subject, undecided, decision.expected, f"among {fold(involved)}; {why}")
        notes.append(f"{UNDECIDED}: {finding.message}")
        if _is_only_set_up(rounds.trials):
            doubts |= dict.fromkeys(involved, f"in pairs: no pair could connect: {undecided[0].detail}")
        else:
            # A pair that was slow or hung may have been unlucky, if no more rounds could tell. A wrong answer can't.
            grave = finding.code == PairOutcome.WRONG or not decision.cleared
            outcome = Outcome.FAIL if grave else Outcome.WARN
            shared.append(Finding(link.subject, outcome, finding.code, notes.pop(), Remedy.INVESTIGATE))
            notes.append(f"{UNDECIDED}: no node of {fold(involved)} is named, as {why}")
    at_bad_switch = {node for node in rounds.members if leaves.get(node) in decision.switches}
    judged = {*decision.cleared, *decision.nodes, *at_bad_switch, *doubts}
    doubts |= {node: "in pairs: no trial has cleared it" for node in rounds.members if node not in judged}
    if decision.cleared and decision.expected is None:
        notes.append(f"{link.name} was not compared, as there is only one pair")

    measurements = tuple(_measure(rounds, decision))
    return ActiveTestReport(
        outliers=tuple(each for each in measurements if each.comparison is Comparison.OUTLIER),
        problems=(*problems, *ratings.rate(NO_NODE, link.check, shared)),
        measurements=measurements,
        passed=tuple(Tested(node=node, check=link.check, subject=link.subject) for node in sorted(decision.cleared)),
        untested=list_broken({node: one_line(why) for node, why in doubts.items()}, link.check, link.subject),
        notes=tuple(notes),
    )


def report_whole(link: PairLink, nodes: Sequence[str], result: EndResult | None, ratings: Ratings) -> ActiveTestReport:
    """A run of all nodes at once has nothing to be compared with, so only its failure is a fault."""
    where = f"on all {len(nodes)} nodes at once"
    if not result:
        return ActiveTestReport(notes=(f"the all-reduce could not be run {where}",))
    if result.outcome is PairOutcome.MEASURED:
        return ActiveTestReport(notes=(f"{where}, the all-reduce ran at {format_value(result.speed)} {link.unit}",))
    trial = Trial((nodes[0], nodes[1]), result.outcome, detail=result.detail)
    finding = _finding(link, link.subject, [trial], None, f"{where}, although every pair passed")
    return ActiveTestReport(problems=ratings.rate(NO_NODE, link.check, [finding]))


def _find_shared(link: PairLink, decision: PairingDecision, leaves: Mapping[str, str]) -> Iterator[Finding]:
    for leaf, proof in decision.switches.items():
        yield _finding(link, f"switch:{leaf}", proof, decision.expected, f"through the switch {leaf}")
    paths: dict[str, list[Trial]] = defaultdict(list)  # all between the same two switches are one fault
    for pair, proof in decision.paths.items():
        ends = sorted({leaves.get(node, "") for node in pair} - {""})
        paths[f"the switches {' and '.join(ends)}" if len(ends) == 2 else " and ".join(pair)] += proof
    for ends_name, proof in paths.items():
        subject, where = f"path:{','.join(proof[0].pair)}", f"between {ends_name}, but not on other paths"
        yield _finding(link, subject, proof, decision.expected, where)


def _finding(link: PairLink, subject: str, proof: Sequence[Trial], expected: float | None, where: str) -> Finding:
    """Tells the gravest that happened in these trials."""
    what = link.name if link.subject == Subject.NODE else f"{link.name} of {link.subject}"
    for outcome, happened in _HAPPENED.items():
        for trial in (trial for trial in proof if trial.outcome is outcome):
            message = f"{what} {happened} {where} ({trial.detail})"
            return Finding(subject, Outcome.FAIL, outcome.value, one_line(message), Remedy.INVESTIGATE)
    speeds = f"{format_value(_mean(proof))} {link.unit}, expected {format_value(expected or 0)},"
    return Finding(subject, Outcome.FAIL, OUTLIER, one_line(f"{what} is {speeds} {where}"), Remedy.INVESTIGATE)


def _explain_undecided(rounds: PairRounds, decision: PairingDecision) -> str:
    if len(rounds.usable) <= 2:
        return "two nodes can't be told apart"
    if not decision.cleared:
        return "no pair was good"
    return "the rounds ran out" if decision.next_pairs else "it did not happen again with other partners"


def _is_only_set_up(trials: Sequence[Trial]) -> bool:
    """Whether nothing ever connected. A firewall or a missing setting does that to healthy nodes."""
    return all(trial.outcome is PairOutcome.UNCONNECTED for trial in trials)


def _measure(rounds: PairRounds, decision: PairingDecision) -> Iterator[ComparedMeasurement]:
    """One for each node. A pair is as slow as its slower node, so a good node's own speed is its best."""
    link, now, best = rounds.link, datetime.now(UTC), defaultdict[str, float](float)
    for trial in rounds.trials:
        for node in trial.pair if trial.outcome is PairOutcome.MEASURED else ():
            best[node] = max(best[node], trial.speed)
    for node, speed in sorted(best.items()):
        proof = decision.nodes.get(node, [])
        is_slow = bool(proof) and all(trial.outcome is PairOutcome.MEASURED for trial in proof)
        expected = decision.expected if is_slow or node in decision.cleared else None
        yield ComparedMeasurement(
            name=link.name,
            value=_mean(proof) if is_slow else speed,
            unit=link.unit,
            better=Better.HIGHER,
            setup=link.setup,
            tolerance=link.tolerance,
            node=node,
            check=link.check,
            subject=link.subject,
            time=now,
            model=link.model,
            comparison=Comparison.OUTLIER if is_slow else Comparison.OK if expected else Comparison.NOT_COMPARED,
            expected=expected,
            against=Basis.PEERS if expected else None,
        )


def _mean(trials: Sequence[Trial]) -> float:
    return sum(trial.speed for trial in trials) / len(trials)
