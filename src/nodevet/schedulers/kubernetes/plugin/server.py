"""The device plugin: each resource's devices follow the verdict."""

import asyncio
import logging

from nodevet.agent.core import Agent
from nodevet.agent.ledger import set_or_after
from nodevet.schedulers.kubernetes.plugin.offers import gpu_check, offers
from nodevet.schedulers.kubernetes.plugin.options import PluginOptions
from nodevet.schedulers.kubernetes.plugin.registration import Registration
from nodevet.schedulers.kubernetes.plugin.service import PluginService

EVERY = 5.0  # seconds; the MIG devices can change while the verdict doesn't
log = logging.getLogger(__name__)


async def serve(agent: Agent, options: PluginOptions) -> None:
    """For ever."""
    if not gpu_check(agent):
        log.warning("the device plugin has no GPUs to offer, as no check of the kind gpu is configured")
    services: dict[str, PluginService] = {}
    agent.withholds_gpus = True
    try:
        async with asyncio.TaskGroup() as group:
            while True:
                changed, current = agent.ledger.next_change(), offers(agent, options)
                for resource in current.keys() - services.keys():
                    services[resource] = PluginService(agent.host, options, resource)
                    group.create_task(Registration(services[resource], options.kubelet_dir).keep())
                for resource, service in services.items():
                    service.offer(current.get(resource, {}))
                await set_or_after(changed, EVERY)
    finally:
        agent.withholds_gpus = False
