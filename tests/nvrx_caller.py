"""A caller of the NVRx service in a process of its own, whose environment names its GPUs."""

import subprocess
import sys

from nodevet.api import nvhcd_pb2

_CALL = """
import grpc, sys
with grpc.insecure_channel("unix://" + sys.argv[1]) as channel:
    sys.stdout.buffer.write(channel.unary_unary("/nvhcd.HealthCheckService/RunHealthCheck")(b"", timeout=8))
"""


def ask_nvrx(socket, env, prefix=()):
    """The reply, or None if the agent gives none."""
    done = subprocess.run([*prefix, sys.executable, "-c", _CALL, socket], env=env, capture_output=True, timeout=90)
    if done.returncode:
        assert b"UNAVAILABLE" in done.stderr or b"DEADLINE_EXCEEDED" in done.stderr, done.stderr
        return None
    return nvhcd_pb2.HealthCheckResponse.FromString(done.stdout)


def gpu_findings(*outcomes):
    """For a script check: GPUs 0, 1... with these outcomes."""
    return [
        {"subject": f"gpu:0000:0{n}:00", "outcome": outcome, "device": {"uuid": f"GPU-{n}", "index": n}}
        for n, outcome in enumerate(outcomes)
    ]
