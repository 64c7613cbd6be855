"""When the count of jobs asks `squeue`, and when it believes 0."""

import asyncio

from nodevet.schedulers.slurm.job_count import SlurmJobCounter
from nodevet.schedulers.slurm.state import SlurmJob, SlurmNode


class Controller:
    def __init__(self):
        self.state, self.running, self.listings = "idle", 0, 0
        self.counter = SlurmJobCounter(self, every=60)

    async def node(self):
        return SlurmNode(frozenset(self.state.split("+")))

    async def jobs(self):
        self.listings += 1
        return [SlurmJob(str(number), "RUNNING", True, 0) for number in range(self.running)]

    def shows(self, state, running):
        self.state, self.running = state, running
        jobs = asyncio.run(self.counter.count(changed=False))
        return jobs.state, jobs.count


def test_jobs_are_listed_only_when_the_node_changes():
    slurm = Controller()
    assert {slurm.shows("mixed+drain", 2) for _ in range(10)} == {("running", 2)}
    assert {slurm.shows("idle+drain", 0) for _ in range(10)} == {("idle", 0)}
    assert slurm.listings == 2


def test_no_jobs_counts_only_on_a_drained_node_that_is_not_busy():
    slurm = Controller()
    assert slurm.shows("idle", 0) == ("counting", 0)  # enough for a test that gives way
    assert slurm.shows("allocated+drain", 0) == ("counting", None)
    assert slurm.shows("idle+drain", 1) == ("running", 1)  # it is suspended
    assert slurm.shows("idle+drain", 0) == ("idle", 0)
