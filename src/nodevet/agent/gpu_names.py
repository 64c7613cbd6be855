"""Places the names for a job's GPUs that the verdict doesn't list: a MIG device's UUID, or a node such as nvidia3."""

from nodevet.agent.core import Agent
from nodevet.api.job_gpus import JobGpus


def gpu_names(agent: Agent, gpus: JobGpus) -> list[str] | None:
    """A job's GPUs as the policy can place them. None means all."""
    names = gpus.as_seen(agent.ledger.plan.confined)
    if not names or not any("MIG-" in name or name.startswith("nvidia") for name in names):
        return names
    from nodevet.checks.gpu.check import GpuCheck

    checks = [runner.check for runner in agent.pool.runners.values() if isinstance(runner.check, GpuCheck)]
    inventory = [gpu for check in checks for gpu in check.inventory()]
    parents = {part.uuid: gpu.subject for gpu in inventory for part in gpu.layout.parts}
    parents |= {f"nvidia{gpu.layout.minor}": gpu.subject for gpu in inventory}
    return [parents.get(name.rpartition("/gpu=")[2], name) for name in names]  # a CDI name ends with the UUID
