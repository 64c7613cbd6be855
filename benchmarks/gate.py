"""CPU of the whole `nodevet gate` process, against `python -c pass` of the same environment.

The two take turns, so that whatever else the machine does falls on both alike.
"""

from statistics import mean, median

from harness import Figure, time_command

RUNS = 500
WARM_UP = 10


def measure(installation):
    with installation.agent() as agent:
        agent.wait_until_work_may_start()
        commands = [installation.python, "-c", "pass"], [installation.nodevet, "gate", "--endpoint", agent.socket]
        pairs = [[time_command(command).cpu_ms for command in commands] for _ in range(WARM_UP + RUNS)]
    bare, gate = zip(*pairs[WARM_UP:], strict=True)
    yield Figure(f"python -c pass, mean of {RUNS}", mean(bare), "ms")
    yield Figure(f"nodevet gate, mean of {RUNS}", mean(gate), "ms")
    yield Figure("ratio of the medians", median(gate) / median(bare), "times")
    yield Figure("ratio of the means", mean(gate) / mean(bare), "times", at_most=1.3)
