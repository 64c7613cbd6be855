"""Real Ray in namespaces of its own, with all that it contacts by default turned off. Hosts are loopback addresses."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from agents import NODEVET, until
from peers.programs import program

HEAD = "127.0.0.2"
GCS_TIMERS = {  # as docs/schedulers/ray.md gives them
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "2000",
    "RAY_health_check_failure_threshold": "3",
}
JOINS = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}  # 0 keeps Ray to loopback, but a worker then refuses to join
HEARS_LATE = {  # a caller that hears of a node's death 0.2 s late, as from a busy head
    "RAY_testing_asio_delay_us": "Subscriber.HandlePublishedMessage_GCS_NODE_ADDRESS_AND_LIVENESS_CHANNEL=200000:200000"
}
_SMALL = "--object-store-memory=80000000", "--dashboard-agent-listen-port=0"
_DRIVER = """
import json, os, sys, time, ray, ray.autoscaler.sdk
answers, sys.stdout = sys.stdout, sys.stderr
runtime_env = json.loads(sys.argv[2])
ray.init(address=sys.argv[1] + ":6379", _node_ip_address=sys.argv[1], log_to_driver=False, runtime_env=runtime_env)
for line in sys.stdin:
    *statements, last = json.loads(line).strip().splitlines()
    try:
        exec("\\n".join(statements))
        print(json.dumps([True, eval(last)], default=str), file=answers, flush=True)
    except Exception as error:
        print(json.dumps([False, repr(error) + str(error)]), file=answers, flush=True)
"""


class Ray:
    def __init__(self):
        self.ray = os.environ.get("RAY_PROGRAM") or program("ray/bin/ray")
        self.folder = Path(tempfile.mkdtemp(prefix="nvr", dir="/tmp"))
        (self.folder / ".ray").mkdir()
        (self.folder / ".ray/auth_token").write_text(os.urandom(32).hex())
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")  # or the head asks three clouds where it runs
        left_out = "PYTHONDONTWRITEBYTECODE", "RAY_ADDRESS", "CUDA_VISIBLE_DEVICES"
        self.env = {k: v for k, v in os.environ.items() if k not in left_out and not k.lower().endswith("_proxy")}
        self.env |= dict.fromkeys(("HOME", "RAY_TMPDIR", "TMPDIR"), str(self.folder))
        self.env |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "disabled"}
        self.env |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "PATH": f"{Path(self.ray).parent}:{os.environ['PATH']}"}
        self._processes, self._driver = [], None

    def __enter__(self):
        script = "mount -t tmpfs tmpfs /dev/shm && ip link set lo up && hostname localhost && echo ready && cat; exit"
        spaces = "--net", "--mount", "--pid", "--uts", "--ipc"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        command = "unshare", *spaces, "--kill-child", "--mount-proc", "sh", "-c", script
        self._holder = subprocess.Popen(command, **pipes)
        assert self._holder.stdout.readline() == b"ready\n", "cannot make namespaces"
        self._init = children(self._holder.pid)[0]
        self._enter = "nsenter", f"--target={self._init}", *spaces
        return self

    def __exit__(self, *_):
        for process in (self._holder, *self._processes):
            process.kill()
            process.communicate()
        shutil.rmtree(self.folder, ignore_errors=True)

    def start(self, name, *command, env=(), **options):
        """Its `inner` is the program's own process."""
        with (self.folder / f"{name}.log").open("a") as log:
            options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "env": self.env | dict(env)} | options
            self._processes.append(
                process := subprocess.Popen([*self._enter, *map(str, command)], text=True, **options)
            )
        process.inner = until(lambda: children(process.pid), f"{name} to start")[0]
        return process

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def head(self, *args, env=(), runtime_env=None, driver_env=()):
        own = f"--node-ip-address={HEAD}", "--num-cpus=0", "--include-dashboard=false", *_SMALL
        (self.folder / "head.log").write_text("")
        self._head = self.start("head", self.ray, "start", "--head", "--block", *own, *args, env=env)
        until(lambda: "will now block" in self.log("head") or self._head.poll() is not None, "the head", 90)
        assert self._head.poll() is None, self.log("head")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        python = Path(self.ray).with_name("python")
        command = python, "-c", _DRIVER, HEAD, json.dumps(runtime_env)
        self._driver = self.start("driver", *command, env=driver_env, **pipes)

    def gcs(self):
        return next(pid for pid in family(self._head.inner) if read(f"/proc/{pid}/comm") == b"gcs_server\n")

    def retries(self):
        """What the driver has logged of its tasks' failures, and of the nodes' deaths that explain them."""
        logs = self.folder.glob("ray/session_latest/logs/python-core-driver*")
        lines = [line for log in logs for line in log.read_text().splitlines()]
        return "\n".join(line[:200] for line in lines if re.search("IsAlive = 0|failed with error|retries left", line))

    def kill_head(self):
        send(signal.SIGKILL, [*family(self._head.inner), self._driver.inner])
        # Here they share its process table, where a new head would take them for a head that still runs.
        until(
            lambda: not any(b"--gcs-address" in read(f"/proc/{pid}/cmdline") for pid in self.processes()), "raylets", 60
        )

    def args(self, number, *more):
        """Of `ray start`, for the host 127.0.0.(10 + number)."""
        ports = f"--min-worker-port={20000 + 100 * number}", f"--max-worker-port={20099 + 100 * number}"
        return f"--address={HEAD}:6379", f"--node-ip-address=127.0.0.{10 + number}", *ports, *_SMALL, *more

    def supervise(self, number, *options, args=("--num-cpus=2",), env=(), nodevet=NODEVET):
        command = *nodevet, "ray", "worker", *options, "--", *self.args(number, *args)
        return self.start(f"worker{number}", *command, env=JOINS | dict(env))

    def do(self, code):
        """Runs it in a driver, and returns the value of its last line."""
        print(json.dumps(code), file=self._driver.stdin, flush=True)
        line = self._driver.stdout.readline()
        assert line, self.log("driver")
        worked, value = json.loads(line)
        assert worked, value
        return value

    def nodes(self, alive=True):
        nodes = self.do("ray.nodes()")
        return [node for node in nodes if node["Alive"] == alive and node["NodeManagerAddress"] != HEAD]

    def hosts(self):
        """The numbers of those that have a live worker."""
        return sorted(int(node["NodeManagerAddress"].rpartition(".")[2]) - 10 for node in self.nodes())

    def drains(self, number):
        """Waits for the drain of this host's worker. Ray also lists one that was killed, until it notices."""
        address = f"127.0.0.{10 + number}"
        ours = {node["NodeID"] for node in self.nodes() if node["NodeManagerAddress"] == address}
        until(lambda: ours & self.do("ray._private.state.state.get_draining_nodes()").keys(), f"{address} to drain")

    def processes(self):
        """All in the namespace."""
        ours, found = os.readlink(f"/proc/{self._init}/ns/pid"), set()
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                found |= {int(pid)} if os.readlink(f"/proc/{pid}/ns/pid") == ours and is_alive(pid) else set()
        return found


def children(pid):
    with contextlib.suppress(OSError):
        return [int(n) for task in Path(f"/proc/{pid}/task").iterdir() for n in (task / "children").read_text().split()]
    return []


def family(pid):
    return [pid, *(member for child in children(pid) for member in family(child))]


def read(path):
    with contextlib.suppress(OSError):
        return Path(path).read_bytes()
    return b""


def is_alive(pid):
    return read(f"/proc/{pid}/stat").rpartition(b")")[2].split()[:1] not in ([], [b"Z"])


def send(number, pids):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
