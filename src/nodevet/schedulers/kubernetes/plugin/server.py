"""Runs the device plugin, and keeps each resource's devices true to the verdict."""

import asyncio
import logging

from nodevet.agent.handle import AgentHandle
from nodevet.runtime.waiting import set_or_after
from nodevet.schedulers.kubernetes.plugin.offers import offers_by_resource
from nodevet.schedulers.kubernetes.plugin.options import PluginOptions
from nodevet.schedulers.kubernetes.plugin.registration import PluginRegistration
from nodevet.schedulers.kubernetes.plugin.service import PluginService

EVERY = 5.0  # seconds; the MIG devices can change while the verdict doesn't
UNTIL_FIRST_POLL = 0.1  # the same, while a new check has not polled yet
log = logging.getLogger(__name__)


async def serve(handle: AgentHandle, options: PluginOptions) -> None:
    if not handle.gpus():
        log.warning("the device plugin has no GPUs to offer, as no check of the kind gpu is configured")
    services: dict[str, PluginService] = {}
    driver_missing = True
    with handle.withholding_gpus():
        async with asyncio.TaskGroup() as group:
            while True:
                changed, inventory, pause = handle.next_change(), handle.gpus(), EVERY
                # A reload makes a new check, which must not take the GPUs out until it has polled.
                if inventory and inventory.driver_missing is not None:
                    driver_missing = inventory.driver_missing
                elif inventory and not handle.verdict.maintenance:
                    pause = UNTIL_FIRST_POLL
                current = offers_by_resource(handle, options, driver_missing)
                for resource in current.keys() - services.keys():
                    services[resource] = PluginService(handle.host, options, resource)
                    group.create_task(PluginRegistration(services[resource], options.kubelet_dir).run())
                for resource, service in services.items():
                    service.set_offers(current.get(resource, {}))
                await set_or_after(changed, pause)
