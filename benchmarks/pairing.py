"""The search in pairs on simulated allocations, and the planned time of a preflight."""

import random
import sys

from harness import CHECKOUT, Figure

from nodevet.checks.perftest.check import SECONDS_PER_PORT
from nodevet.jobs.testing import planning
from nodevet.jobs.testing.orders import PairLink
from nodevet.policy.outliers import TOLERANCE
from nodevet.policy.pairing import count_healthy_rounds
from nodevet.policy.pairing_trials import PairOutcome

SEEDS = range(1000, 2000)  # the search was tuned on seeds below 200
FAULTS = {"15% slow": 0.85, "half speed": 0.5, "hung": PairOutcome.HUNG, "wrong answer": PairOutcome.WRONG}
NOISES = 0.02, 0.03


def measure(installation):
    sys.path.append(str(CHECKOUT / "tests"))
    from simulated_pairs import Fabric

    def search(count, many, fault, seeds=SEEDS, **options):
        for seed in seeds:
            bad = random.Random(-seed).sample(range(count), many)
            fabric = Fabric(count, dict.fromkeys(bad, fault), seed=seed, **options)
            yield fabric, fabric.search()

    for noise in NOISES:
        everything = []
        for name, fault in FAULTS.items():
            everything += (runs := list(search(64, 1, fault, noise=noise)))
            yield from naming(f"1 of 64 {name}, {noise:.0%} noise", runs, at_most=2)
        for count, many, seeds in ((64, 6, SEEDS[:200]), (1024, 100, SEEDS[:20])):
            for name in ("15% slow", "half speed"):
                everything += (runs := list(search(count, many, FAULTS[name], seeds, noise=noise)))
                yield from naming(f"{many} of {count} {name}, {noise:.0%} noise", runs)
        yield from naming(f"1 of 3 15% slow, {noise:.0%} noise", list(search(3, 1, 0.85, noise=noise)))
        yield from innocents(f"good nodes in these searches, {noise:.0%} noise", everything)
        for count in (3, 64):
            for kind in ("noise", "spread"):
                runs = list(search(count, 0, 1, **{"noise": 0.01, kind: noise}))
                yield from innocents(f"{count} healthy nodes, {noise:.0%} {kind}", runs)
                yield Figure(
                    "  searches with any other finding", share(bool(d.paths or d.undecided) for _, d in runs), "%"
                )
        for name, part in (("switch", "s3"), ("uplink", "up:s3")):
            found = [Fabric(64, {part: 0.5}, leaf_size=8, noise=noise, seed=seed).search() for seed in SEEDS[:200]]
            right = (list(each.switches) == ["s3"] and not each.nodes for each in found)
            yield Figure(f"half-speed {name} named alone, {noise:.0%} noise", share(right), "%")

    for count in (2, 3, 8, 64, 1024):
        fabric = Fabric(count, leaf_size=16)
        work = planning.LinkWork(fabric.nodes, count_healthy_rounds(fabric.nodes, fabric.leaves))
        links = [link("node", planning.GPU_ROUND), *(link(f"ib:mlx5_{at}/1", SECONDS_PER_PORT) for at in range(8))]
        seconds = planning.OWN_TESTS + planning.plan_pairs(dict.fromkeys(links, work), brief=True).seconds
        yield Figure(f"preflight of {count} nodes of 8 GPUs, as planned", seconds, "s", at_most=30)


def link(subject, seconds):
    return PairLink(
        check="", subject=subject, name="", unit="", model="", setup="", tolerance=TOLERANCE, round_seconds=seconds
    )


def naming(title, runs, at_most=None):
    rounds = sorted(fabric.named_in.get(node, float("inf")) for fabric, _ in runs for node in fabric.faults)
    yield Figure(f"{title}: median", rounds[len(rounds) // 2], "rounds", at_most)
    yield Figure("  named in two rounds", share(each <= 2 for each in rounds), "%")
    yield Figure("  named in the end", share(each < float("inf") for each in rounds), "%")


def innocents(title, runs):
    yield Figure(title, sum(len(fabric.nodes) - len(fabric.faults) for fabric, _ in runs))
    yield Figure(
        "  of which named", sum(len(decision.nodes.keys() - fabric.faults.keys()) for fabric, decision in runs)
    )


def share(answers):
    answers = list(answers)
    return 100 * sum(answers) / len(answers)
