"""Asks a node repair controller for a new machine, through the condition that `replace_condition` names."""

from datetime import UTC, datetime

from nodevet import policy
from nodevet.agent.handle import AgentHandle, Disruption
from nodevet.model import ClearsOn, Fault, Refused, Remedy, Verdict, one_line
from nodevet.schedulers.kubernetes import patches
from nodevet.schedulers.kubernetes.api_server import CONFLICT, ApiServer
from nodevet.schedulers.kubernetes.errors import KubernetesError
from nodevet.schedulers.kubernetes.objects import CONDITION, MARK, KubeNode
from nodevet.schedulers.kubernetes.options import KubernetesOptions


def find_reason_to_replace(verdict: Verdict, will_repair: bool) -> Fault | None:
    """The first fault of this machine's hardware that nothing milder is going to mend."""
    for fault in policy.evictions(verdict):
        if fault.clears_on is ClearsOn.VERIFICATION:
            continue
        unrepaired = fault.remedy in (Remedy.RESET_GPU, Remedy.REBOOT) and not will_repair
        # A fault that only an operator can clear, and that still evicts, has outlived its repairs or is a dead disk.
        given_up = fault.remedy is Remedy.INVESTIGATE and fault.clears_on is ClearsOn.OPERATOR
        if fault.remedy is Remedy.REPLACE or unrepaired or given_up:
            return fault
    return None


class ReplacementRequester:
    """Keeps the condition on the Node while a fault calls for replacement. At other times there is none."""

    def __init__(self, handle: AgentHandle, api: ApiServer, options: KubernetesOptions) -> None:
        self._handle = handle
        self._api = api
        self._options = options
        self._obstacle = ""  # the one that the history has already

    async def update(self, node: KubeNode) -> None:
        name, fault = self._options.replace_condition, await self._find_fault(node)
        shown = node.status.condition(name)
        if not fault:
            self._obstacle = ""
            await self._write(patches.lift_conditions_patch(node, keep=[CONDITION]))
            return
        reason = self._options.replace_reason or patches.as_reason(fault.code)
        if shown and not shown.is_ours:
            await self._hold_back(f"another program keeps the condition {name}")
        elif shown and (shown.status, shown.reason) == (self._options.status_to_replace, reason):
            pass
        elif not shown and isinstance(answer := await self._handle.permit(Disruption.EVICT), Refused):
            await self._hold_back(answer.reason)
        else:
            why = one_line(f"{fault.check}: {fault.message} ({fault.code} on {fault.subject})", 1000)
            wanted = patches.NodeHealth(self._options.status_to_replace, reason, MARK + why)
            patch = patches.condition_patch(node, wanted, datetime.now(UTC), name)
            # Only for the version that was read, in which the condition was nobody else's.
            if await self._write(patch | {"metadata": {"resourceVersion": node.metadata.resourceVersion}}):
                await self._handle.record_event("kubernetes-replace", f"set {name} to have the node replaced: {why}")

    async def _find_fault(self, node: KubeNode) -> Fault | None:
        # The taint is soft while a GPU Operator has yet to bring the driver.
        if self._handle.settings.observing or node.effect_of(self._options.taint) == patches.SOFT:
            return None
        will_repair = not policy.evictions(self._handle.verdict) or await self._handle.will_repair()
        return find_reason_to_replace(self._handle.verdict, will_repair)

    async def _write(self, patch: patches.Patch) -> bool:
        """Returns whether the Node was changed. After a conflict, the watch brings the newer Node."""
        try:
            return bool(patch and await self._api.patch_node(patch))
        except KubernetesError as error:
            if error.status != CONFLICT:
                raise
            return False

    async def _hold_back(self, why: str) -> None:
        if why != self._obstacle:
            self._obstacle = why
            await self._handle.record_event("kubernetes-not-replaced", f"cannot have the node replaced: {why}")
