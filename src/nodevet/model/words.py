"""The fixed words: outcomes, severities, remedies, states and groups."""

from enum import StrEnum

OPERATOR = "operator"  # the `check` of a fault that an operator reported
AGENT = "agent"  # the `check` of a warning about the agent itself
MIRROR_UNREAD = "mirror-unread"  # the code of the fault that stands until a configured mirror has been read
WITHDRAWN = "withdrawn"  # the code of the warning that stands from `nodevet withdraw` until the agent restarts
PART_REPLACED, NEW_NODE = AWAIT_TESTS = "part-replaced", "new-node"  # the codes of faults that only ask for tests
DEEP = "deep"
EVERY_QUICK = ("prolog", "epilog")
GROUPS = ("host", "storage", "network", "gpu", "logs", *EVERY_QUICK, DEEP)
# The NVIDIA driver's recovery actions that only a reset ends. 3 and 5 end by themselves.
ASK_FOR_RESET = (1, 4, 6)


class Outcome(StrEnum):
    """What a check says about a subject, from best to worst."""

    SKIP = "skip"
    PASS = "pass"
    UNKNOWN = "unknown"
    WARN = "warn"
    FAIL = "fail"


class Severity(StrEnum):
    WARNING = "warning"
    CRITICAL = "critical"


class Scope(StrEnum):
    DEVICE = "device"
    NODE = "node"


class Remedy(StrEnum):
    """What mends a fault, from mildest to strongest."""

    NONE = "none"
    RESTART_JOB = "restart_job"
    INVESTIGATE = "investigate"
    RESET_GPU = "reset_gpu"
    REBOOT = "reboot"
    REPLACE = "replace"


class ClearsOn(StrEnum):
    """The evidence that clears a fault."""

    PASSES = "passes"
    RESET = "reset"
    REBOOT = "reboot"
    REPLACEMENT = "replacement"
    VERIFICATION = "verification"  # repaired; now the subject's checks and the deep group must pass
    RECOVERY = "recovery"  # a line in the log that says so
    EXPIRY = "expiry"  # only a warning can
    OPERATOR = "operator"


class State(StrEnum):
    HEALTHY = "healthy"
    DEGRADED = "degraded"
    PENDING = "pending"
    UNHEALTHY = "unhealthy"


class Mode(StrEnum):
    ENFORCE = "enforce"
    OBSERVE = "observe"


class EventType(StrEnum):
    OPENED = "opened"
    CHANGED = "changed"
    CLEARED = "cleared"
    RETIRED = "retired"
    JOB_ERROR = "job_error"
    JOB = "job"  # a job's outcome, as its guard or its scheduler told it
    ACTION = "action"
    GAP = "gap"  # only on a stream: events after the cursor are no longer stored


class Culprit(StrEnum):
    NODE = "node"
    SHARED = "shared"  # something that other nodes use too
    JOB = "job"
    UNKNOWN = "unknown"
