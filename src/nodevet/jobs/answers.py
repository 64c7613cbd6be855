"""The gate's answers, and the times that the gate and its fallback both keep to."""

from nodevet.api.gate import NODE_AT_FAULT

AT_FAULT = "the node is at fault: "
NOT_AT_FAULT = "the node is not at fault: "
CANNOT_TELL = "cannot tell whether the node is at fault: "
SHARED = "shared with other nodes"  # the last remark on a shared fault
FRESH = 120  # seconds for a fresh run of the checks
RESTART = 10  # seconds for an agent that has died to come back; its unit restarts it after two
CONFIRM_AFTER = 1.0  # seconds from a check's first failure to the run that confirms it, as in the agent


class Obstacle:
    """Why a job may not start. It is `model.Refused` for code that can't afford to import the model."""

    def __init__(self, reason: str) -> None:
        self.reason = reason


class Attribution:
    """Whose fault a job's failure was.

    `culprit` is "node", "shared", "job" or "unknown", and is the same in observe mode. `node_at_fault` says that the
    guard exits 75, which it doesn't for a fault that is only observed.
    """

    def __init__(self, culprit: str, reason: str, *, node_at_fault: bool = False) -> None:
        self.culprit = culprit
        self.reason = reason
        self.node_at_fault = node_at_fault

    @classmethod
    def from_reply(cls, status: int, sentence: str) -> "Attribution":
        """Reads an agent's answer to `blame`. The sentence's first words are part of the protocol, in every release."""
        if status == NODE_AT_FAULT or (not status and sentence.startswith(AT_FAULT)):
            culprit = "shared" if f", {SHARED})" in sentence else "node"
            return cls(culprit, sentence.removeprefix(AT_FAULT), node_at_fault=bool(status))
        if not status and sentence.startswith(NOT_AT_FAULT):
            return cls("job", sentence.removeprefix(NOT_AT_FAULT))
        return cls("unknown", sentence.removeprefix(CANNOT_TELL))

    @property
    def sentence(self) -> str:
        """The answer for the job's user."""
        return {"job": NOT_AT_FAULT, "unknown": CANNOT_TELL}.get(self.culprit, AT_FAULT) + self.reason
