"""Scripts that give measurements, and the ways to run them as tests."""

import json
import os

from agents import nodevet

SLOW = "gpu:0000:03:00"


def speeds(*values, name="gemm", **fields):
    return [
        {
            "outcome": "pass",
            "subject": f"gpu:0000:{slot:02x}:00",
            "measurements": [{"name": name, "value": value, "unit": "TFLOP/s", "better": "higher"}],
            **fields,
        }
        for slot, value in enumerate(values)
    ]


def in_turn(switch, *runs):
    """Has the script give these findings in its next runs, and the last from then on."""
    cases = "".join(
        f"{switch.runs + n}) cat <<'END'\n{json.dumps(run)}\nEND\n;;\n" for n, run in enumerate(runs[:-1], 1)
    )
    runs_file = switch.script.with_suffix(".runs")
    switch.does(f"case $(wc -l < {runs_file}) in\n{cases}*) cat <<'END'\n{json.dumps(runs[-1])}\nEND\n;;\nesac")


def run_test(agent, *options):
    done = agent.cli("test", "--json", *options)
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


def run_alone(agent, *options, **env):
    return nodevet("test", "--config", agent.write(), *options, env={**os.environ, **env})
