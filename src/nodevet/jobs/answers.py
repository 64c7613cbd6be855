"""The gate's answers, and the times that the gate and its fallback both keep to."""

AT_FAULT = "the node is at fault: "
CANNOT_TELL = "cannot tell whether the node is at fault: "
FRESH = 120  # seconds for a fresh run of the checks
RESTART = 10  # seconds for an agent that has died to come back; its unit restarts it after two
CONFIRM_AFTER = 1.0  # seconds from a check's first failure to the run that confirms it, as in the agent


class Obstacle:
    """Why a job may not start. It is `model.Refused` for code that can't afford to import the model."""

    def __init__(self, reason: str) -> None:
        self.reason = reason


class Attribution:
    """Whose fault a job's failure was, with a sentence for its user."""

    def __init__(self, node_at_fault: bool, sentence: str) -> None:
        self.node_at_fault = node_at_fault
        self.sentence = sentence
