"""Counts the users' pods on the node."""

from nodevet.model import JobCount
from nodevet.schedulers.kubernetes.api_server import ApiServer
from nodevet.schedulers.kubernetes.errors import KubernetesError
from nodevet.schedulers.kubernetes.options import KubernetesOptions
from nodevet.schedulers.kubernetes.patches import HARD

COUNTED = "pods in Kubernetes, without the node's own"


class PodCounter:
    """Reads the API server's cache, since any other list of pods may make etcd read the whole cluster's."""

    def __init__(self, api: ApiServer, options: KubernetesOptions) -> None:
        self._api = api
        self._taints = options.taint, options.pending_taint
        self._was_idle = False

    async def count(self, changed: bool) -> JobCount:
        was_idle, self._was_idle = self._was_idle and not changed, False
        try:
            node = await self._api.node()  # first: pods that are listed before the taint may not be all
            kept_out = node.spec.unschedulable or any(node.effect_of(key) == HARD for key in self._taints)
            count = sum(pod.is_waited_for for pod in await self._api.pods(cached=True))
            if kept_out and not count and not was_idle:  # the cache may lack the latest pod
                count = sum(pod.is_waited_for for pod in await self._api.pods())
        except KubernetesError as error:
            return JobCount.unknown(COUNTED, str(error))
        self._was_idle = kept_out and not count
        return JobCount.of(count, COUNTED, kept_out=kept_out)
