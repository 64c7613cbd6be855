"""NVRx's own launcher, on CPU. It asks the agent before it starts a worker, and before each restart."""

import pytest
from peers import nvrx

every_release = pytest.mark.parametrize("release", nvrx.RELEASES)
WHY = "the fan has stopped"


class Job:
    """A worker and a check that are both shell text, on a node whose agent has found it healthy."""

    def __init__(self, agent, sandbox):
        self._agent, self._sandbox = agent, sandbox
        self.broken, self._starts = agent.folder / "broken", agent.folder / "starts"
        self._starts.touch()
        self._probe = agent.switch()
        self._probe.does(f"if [ -e {self.broken} ]; then echo {WHY}; exit 1; fi")
        assert agent.start().verdict().state == "healthy"

    def launch(self, release, worker="true"):
        before = self._probe.runs
        done = self._sandbox.run(
            *nvrx.launcher(release),
            *("--nnodes", 1, "--nproc-per-node", 1, "--max-restarts", 2),
            *("--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:29500"),
            *("--ft-node-health-check-endpoint", f"unix://{self._agent.socket}"),
            *("--no-python", "sh", "-c", f"echo start >> {self._starts}; {worker}"),
            env={"TMPDIR": str(self._agent.folder)},
            timeout=110,
        )
        self.status, self.log = done.returncode, done.stdout + done.stderr
        self.calls, self.starts = self._probe.runs - before, len(self._starts.read_text().splitlines())
        print(self.log)


@pytest.fixture
def job(agent, sandbox):
    return Job(agent, sandbox)


def refusal(release):
    """The exit status on an unhealthy node: 0.6.0 exits 0 on purpose."""
    return 0 if release == "0.6.0" else 1


@every_release
def test_it_trains_on_a_healthy_node(job, release):
    job.launch(release)
    assert (job.calls, job.starts, job.status) == (1, 1, 0)


@every_release
def test_it_does_not_start_on_an_unhealthy_node(job, release):
    job.broken.touch()
    job.launch(release)
    assert (job.calls, job.starts, job.status) == (1, 0, refusal(release))
    assert WHY in job.log


@every_release
def test_it_does_not_restart_a_worker_once_the_node_has_gone_bad(job, release):
    job.launch(release, worker=f"touch {job.broken}; exit 1")
    assert (job.calls, job.starts, job.status) == (2, 1, refusal(release))
    assert WHY in job.log


def test_it_does_restart_a_worker_on_a_healthy_node(job, agent):
    job.launch(nvrx.RELEASES[-1], worker=f"! mkdir {agent.folder}/failed-once")
    assert (job.calls, job.starts, job.status) == (2, 2, 0)
