"""The device plugin: each resource's devices follow the verdict."""

import asyncio
import logging

from nodevet.agent.core import Agent
from nodevet.runtime.waiting import set_or_after
from nodevet.schedulers.kubernetes.plugin.offers import gpu_check, offers
from nodevet.schedulers.kubernetes.plugin.options import PluginOptions
from nodevet.schedulers.kubernetes.plugin.registration import Registration
from nodevet.schedulers.kubernetes.plugin.service import PluginService

EVERY = 5.0  # seconds; the MIG devices can change while the verdict doesn't
SOON = 0.1  # nor need a new check's first poll change the verdict
log = logging.getLogger(__name__)


async def serve(agent: Agent, options: PluginOptions) -> None:
    """For ever."""
    if not gpu_check(agent):
        log.warning("the device plugin has no GPUs to offer, as no check of the kind gpu is configured")
    services: dict[str, PluginService] = {}
    agent.withholds_gpus, driver_missing = True, True
    try:
        async with asyncio.TaskGroup() as group:
            while True:
                changed, check, pause = agent.ledger.next_change(), gpu_check(agent), EVERY
                if check and check.has_polled():  # a reload makes a new check, and must not take the GPUs out
                    driver_missing = check.driver_missing()
                elif check and not agent.ledger.verdict.maintenance:
                    pause = SOON
                current = offers(agent, options, driver_missing)
                for resource in current.keys() - services.keys():
                    services[resource] = PluginService(agent.host, options, resource)
                    group.create_task(Registration(services[resource], options.kubelet_dir).keep())
                for resource, service in services.items():
                    service.offer(current.get(resource, {}))
                await set_or_after(changed, pause)
    finally:
        agent.withholds_gpus = False
