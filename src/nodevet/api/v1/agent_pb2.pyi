from google.protobuf import timestamp_pb2 as _timestamp_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Verdict(_message.Message):
    __slots__ = ("schema", "node", "state", "remedy", "reason", "would_be", "faults", "checks", "gpus", "waiting_for", "silences", "maintenance", "reload_error", "repair", "jobs", "holds")
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    REMEDY_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    WOULD_BE_FIELD_NUMBER: _ClassVar[int]
    FAULTS_FIELD_NUMBER: _ClassVar[int]
    CHECKS_FIELD_NUMBER: _ClassVar[int]
    GPUS_FIELD_NUMBER: _ClassVar[int]
    WAITING_FOR_FIELD_NUMBER: _ClassVar[int]
    SILENCES_FIELD_NUMBER: _ClassVar[int]
    MAINTENANCE_FIELD_NUMBER: _ClassVar[int]
    RELOAD_ERROR_FIELD_NUMBER: _ClassVar[int]
    REPAIR_FIELD_NUMBER: _ClassVar[int]
    JOBS_FIELD_NUMBER: _ClassVar[int]
    HOLDS_FIELD_NUMBER: _ClassVar[int]
    schema: int
    node: str
    state: str
    remedy: str
    reason: str
    would_be: str
    faults: _containers.RepeatedCompositeFieldContainer[Fault]
    checks: _containers.RepeatedCompositeFieldContainer[CheckResult]
    gpus: _containers.RepeatedCompositeFieldContainer[Gpu]
    waiting_for: _containers.RepeatedScalarFieldContainer[str]
    silences: _containers.RepeatedCompositeFieldContainer[ActiveSilence]
    maintenance: ActiveMaintenance
    reload_error: str
    repair: str
    jobs: JobCount
    holds: _containers.RepeatedCompositeFieldContainer[Hold]
    def __init__(self, schema: _Optional[int] = ..., node: _Optional[str] = ..., state: _Optional[str] = ..., remedy: _Optional[str] = ..., reason: _Optional[str] = ..., would_be: _Optional[str] = ..., faults: _Optional[_Iterable[_Union[Fault, _Mapping]]] = ..., checks: _Optional[_Iterable[_Union[CheckResult, _Mapping]]] = ..., gpus: _Optional[_Iterable[_Union[Gpu, _Mapping]]] = ..., waiting_for: _Optional[_Iterable[str]] = ..., silences: _Optional[_Iterable[_Union[ActiveSilence, _Mapping]]] = ..., maintenance: _Optional[_Union[ActiveMaintenance, _Mapping]] = ..., reload_error: _Optional[str] = ..., repair: _Optional[str] = ..., jobs: _Optional[_Union[JobCount, _Mapping]] = ..., holds: _Optional[_Iterable[_Union[Hold, _Mapping]]] = ...) -> None: ...

class Hold(_message.Message):
    __slots__ = ("kind", "until", "by", "reason", "subjects", "admits_jobs", "waiting")
    KIND_FIELD_NUMBER: _ClassVar[int]
    UNTIL_FIELD_NUMBER: _ClassVar[int]
    BY_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    SUBJECTS_FIELD_NUMBER: _ClassVar[int]
    ADMITS_JOBS_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    kind: str
    until: _timestamp_pb2.Timestamp
    by: str
    reason: str
    subjects: _containers.RepeatedScalarFieldContainer[str]
    admits_jobs: bool
    waiting: bool
    def __init__(self, kind: _Optional[str] = ..., until: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., by: _Optional[str] = ..., reason: _Optional[str] = ..., subjects: _Optional[_Iterable[str]] = ..., admits_jobs: bool = ..., waiting: bool = ...) -> None: ...

class JobCount(_message.Message):
    __slots__ = ("state", "count", "counted", "reason")
    STATE_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    COUNTED_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    state: str
    count: int
    counted: str
    reason: str
    def __init__(self, state: _Optional[str] = ..., count: _Optional[int] = ..., counted: _Optional[str] = ..., reason: _Optional[str] = ...) -> None: ...

class Fault(_message.Message):
    __slots__ = ("check", "subject", "code", "severity", "scope", "remedy", "message", "since", "clears_on", "recovery", "shared", "observed", "silenced", "uuid", "evidence", "secondary", "evicts", "capped", "cappable")
    CHECK_FIELD_NUMBER: _ClassVar[int]
    SUBJECT_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    SEVERITY_FIELD_NUMBER: _ClassVar[int]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    REMEDY_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    SINCE_FIELD_NUMBER: _ClassVar[int]
    CLEARS_ON_FIELD_NUMBER: _ClassVar[int]
    RECOVERY_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    OBSERVED_FIELD_NUMBER: _ClassVar[int]
    SILENCED_FIELD_NUMBER: _ClassVar[int]
    UUID_FIELD_NUMBER: _ClassVar[int]
    EVIDENCE_FIELD_NUMBER: _ClassVar[int]
    SECONDARY_FIELD_NUMBER: _ClassVar[int]
    EVICTS_FIELD_NUMBER: _ClassVar[int]
    CAPPED_FIELD_NUMBER: _ClassVar[int]
    CAPPABLE_FIELD_NUMBER: _ClassVar[int]
    check: str
    subject: str
    code: str
    severity: str
    scope: str
    remedy: str
    message: str
    since: _timestamp_pb2.Timestamp
    clears_on: str
    recovery: str
    shared: bool
    observed: bool
    silenced: bool
    uuid: str
    evidence: str
    secondary: bool
    evicts: bool
    capped: bool
    cappable: bool
    def __init__(self, check: _Optional[str] = ..., subject: _Optional[str] = ..., code: _Optional[str] = ..., severity: _Optional[str] = ..., scope: _Optional[str] = ..., remedy: _Optional[str] = ..., message: _Optional[str] = ..., since: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., clears_on: _Optional[str] = ..., recovery: _Optional[str] = ..., shared: bool = ..., observed: bool = ..., silenced: bool = ..., uuid: _Optional[str] = ..., evidence: _Optional[str] = ..., secondary: bool = ..., evicts: bool = ..., capped: bool = ..., cappable: bool = ...) -> None: ...

class CheckResult(_message.Message):
    __slots__ = ("name", "outcome", "duration_ms", "message", "deep")
    NAME_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    DURATION_MS_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    DEEP_FIELD_NUMBER: _ClassVar[int]
    name: str
    outcome: str
    duration_ms: float
    message: str
    deep: bool
    def __init__(self, name: _Optional[str] = ..., outcome: _Optional[str] = ..., duration_ms: _Optional[float] = ..., message: _Optional[str] = ..., deep: bool = ...) -> None: ...

class Gpu(_message.Message):
    __slots__ = ("subject", "state", "uuid", "index", "product", "serial", "slot", "vbios", "aliases")
    SUBJECT_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    UUID_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    PRODUCT_FIELD_NUMBER: _ClassVar[int]
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    VBIOS_FIELD_NUMBER: _ClassVar[int]
    ALIASES_FIELD_NUMBER: _ClassVar[int]
    subject: str
    state: str
    uuid: str
    index: int
    product: str
    serial: str
    slot: str
    vbios: str
    aliases: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, subject: _Optional[str] = ..., state: _Optional[str] = ..., uuid: _Optional[str] = ..., index: _Optional[int] = ..., product: _Optional[str] = ..., serial: _Optional[str] = ..., slot: _Optional[str] = ..., vbios: _Optional[str] = ..., aliases: _Optional[_Iterable[str]] = ...) -> None: ...

class ActiveMaintenance(_message.Message):
    __slots__ = ("until", "by", "reason", "admits_jobs")
    UNTIL_FIELD_NUMBER: _ClassVar[int]
    BY_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    ADMITS_JOBS_FIELD_NUMBER: _ClassVar[int]
    until: _timestamp_pb2.Timestamp
    by: str
    reason: str
    admits_jobs: bool
    def __init__(self, until: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., by: _Optional[str] = ..., reason: _Optional[str] = ..., admits_jobs: bool = ...) -> None: ...

class Labels(_message.Message):
    __slots__ = ("labels",)
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    LABELS_FIELD_NUMBER: _ClassVar[int]
    labels: _containers.ScalarMap[str, str]
    def __init__(self, labels: _Optional[_Mapping[str, str]] = ...) -> None: ...

class ActiveSilence(_message.Message):
    __slots__ = ("check", "until", "by", "reason", "code", "subject")
    CHECK_FIELD_NUMBER: _ClassVar[int]
    UNTIL_FIELD_NUMBER: _ClassVar[int]
    BY_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    SUBJECT_FIELD_NUMBER: _ClassVar[int]
    check: str
    until: _timestamp_pb2.Timestamp
    by: str
    reason: str
    code: str
    subject: str
    def __init__(self, check: _Optional[str] = ..., until: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., by: _Optional[str] = ..., reason: _Optional[str] = ..., code: _Optional[str] = ..., subject: _Optional[str] = ...) -> None: ...

class Event(_message.Message):
    __slots__ = ("schema", "id", "time", "type", "message", "check", "subject", "code", "severity", "scope", "remedy", "observed", "by", "job", "status", "culprit", "user", "shared", "silenced", "was", "capped")
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    CHECK_FIELD_NUMBER: _ClassVar[int]
    SUBJECT_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    SEVERITY_FIELD_NUMBER: _ClassVar[int]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    REMEDY_FIELD_NUMBER: _ClassVar[int]
    OBSERVED_FIELD_NUMBER: _ClassVar[int]
    BY_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    CULPRIT_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    SILENCED_FIELD_NUMBER: _ClassVar[int]
    WAS_FIELD_NUMBER: _ClassVar[int]
    CAPPED_FIELD_NUMBER: _ClassVar[int]
    schema: int
    id: int
    time: _timestamp_pb2.Timestamp
    type: str
    message: str
    check: str
    subject: str
    code: str
    severity: str
    scope: str
    remedy: str
    observed: bool
    by: str
    job: str
    status: int
    culprit: str
    user: str
    shared: bool
    silenced: bool
    was: str
    capped: bool
    def __init__(self, schema: _Optional[int] = ..., id: _Optional[int] = ..., time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., type: _Optional[str] = ..., message: _Optional[str] = ..., check: _Optional[str] = ..., subject: _Optional[str] = ..., code: _Optional[str] = ..., severity: _Optional[str] = ..., scope: _Optional[str] = ..., remedy: _Optional[str] = ..., observed: bool = ..., by: _Optional[str] = ..., job: _Optional[str] = ..., status: _Optional[int] = ..., culprit: _Optional[str] = ..., user: _Optional[str] = ..., shared: bool = ..., silenced: bool = ..., was: _Optional[str] = ..., capped: bool = ...) -> None: ...

class Change(_message.Message):
    __slots__ = ("events", "verdict")
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    events: _containers.RepeatedCompositeFieldContainer[Event]
    verdict: Verdict
    def __init__(self, events: _Optional[_Iterable[_Union[Event, _Mapping]]] = ..., verdict: _Optional[_Union[Verdict, _Mapping]] = ...) -> None: ...

class GetVerdictRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class RunChecksRequest(_message.Message):
    __slots__ = ("checks", "groups")
    CHECKS_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    checks: _containers.RepeatedScalarFieldContainer[str]
    groups: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, checks: _Optional[_Iterable[str]] = ..., groups: _Optional[_Iterable[str]] = ...) -> None: ...

class WatchVerdictsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WatchEventsRequest(_message.Message):
    __slots__ = ("after",)
    AFTER_FIELD_NUMBER: _ClassVar[int]
    after: int
    def __init__(self, after: _Optional[int] = ...) -> None: ...

class GetHistoryRequest(_message.Message):
    __slots__ = ("since", "until")
    SINCE_FIELD_NUMBER: _ClassVar[int]
    UNTIL_FIELD_NUMBER: _ClassVar[int]
    since: _timestamp_pb2.Timestamp
    until: _timestamp_pb2.Timestamp
    def __init__(self, since: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., until: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ...) -> None: ...

class ReportRequest(_message.Message):
    __slots__ = ("message", "subject", "code", "severity", "remedy")
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    SUBJECT_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    SEVERITY_FIELD_NUMBER: _ClassVar[int]
    REMEDY_FIELD_NUMBER: _ClassVar[int]
    message: str
    subject: str
    code: str
    severity: str
    remedy: str
    def __init__(self, message: _Optional[str] = ..., subject: _Optional[str] = ..., code: _Optional[str] = ..., severity: _Optional[str] = ..., remedy: _Optional[str] = ...) -> None: ...

class ClearRequest(_message.Message):
    __slots__ = ("matching", "all", "reason", "forget", "verify")
    MATCHING_FIELD_NUMBER: _ClassVar[int]
    ALL_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    FORGET_FIELD_NUMBER: _ClassVar[int]
    VERIFY_FIELD_NUMBER: _ClassVar[int]
    matching: _containers.RepeatedScalarFieldContainer[str]
    all: bool
    reason: str
    forget: bool
    verify: bool
    def __init__(self, matching: _Optional[_Iterable[str]] = ..., all: bool = ..., reason: _Optional[str] = ..., forget: bool = ..., verify: bool = ...) -> None: ...

class SilenceRequest(_message.Message):
    __slots__ = ("check", "until", "reason", "code", "subject")
    CHECK_FIELD_NUMBER: _ClassVar[int]
    UNTIL_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    SUBJECT_FIELD_NUMBER: _ClassVar[int]
    check: str
    until: _timestamp_pb2.Timestamp
    reason: str
    code: str
    subject: str
    def __init__(self, check: _Optional[str] = ..., until: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., reason: _Optional[str] = ..., code: _Optional[str] = ..., subject: _Optional[str] = ...) -> None: ...

class GetLabelsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class SetMaintenanceRequest(_message.Message):
    __slots__ = ("until", "reason")
    UNTIL_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    until: _timestamp_pb2.Timestamp
    reason: str
    def __init__(self, until: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., reason: _Optional[str] = ...) -> None: ...

class GetEvidenceRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class EvidenceFile(_message.Message):
    __slots__ = ("name", "data")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    name: str
    data: bytes
    def __init__(self, name: _Optional[str] = ..., data: _Optional[bytes] = ...) -> None: ...

class GetBlameRequest(_message.Message):
    __slots__ = ("since", "until", "gpus")
    SINCE_FIELD_NUMBER: _ClassVar[int]
    UNTIL_FIELD_NUMBER: _ClassVar[int]
    GPUS_FIELD_NUMBER: _ClassVar[int]
    since: _timestamp_pb2.Timestamp
    until: _timestamp_pb2.Timestamp
    gpus: str
    def __init__(self, since: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., until: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., gpus: _Optional[str] = ...) -> None: ...

class Blame(_message.Message):
    __slots__ = ("schema", "node", "culprit", "reason", "faults", "nodes", "suspects")
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    CULPRIT_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    FAULTS_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    SUSPECTS_FIELD_NUMBER: _ClassVar[int]
    schema: int
    node: str
    culprit: str
    reason: str
    faults: _containers.RepeatedCompositeFieldContainer[Spell]
    nodes: _containers.RepeatedScalarFieldContainer[str]
    suspects: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, schema: _Optional[int] = ..., node: _Optional[str] = ..., culprit: _Optional[str] = ..., reason: _Optional[str] = ..., faults: _Optional[_Iterable[_Union[Spell, _Mapping]]] = ..., nodes: _Optional[_Iterable[str]] = ..., suspects: _Optional[_Iterable[str]] = ...) -> None: ...

class Spell(_message.Message):
    __slots__ = ("check", "subject", "code", "scope", "message", "shared", "secondary", "since", "until", "observed")
    CHECK_FIELD_NUMBER: _ClassVar[int]
    SUBJECT_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    SECONDARY_FIELD_NUMBER: _ClassVar[int]
    SINCE_FIELD_NUMBER: _ClassVar[int]
    UNTIL_FIELD_NUMBER: _ClassVar[int]
    OBSERVED_FIELD_NUMBER: _ClassVar[int]
    check: str
    subject: str
    code: str
    scope: str
    message: str
    shared: bool
    secondary: bool
    since: _timestamp_pb2.Timestamp
    until: _timestamp_pb2.Timestamp
    observed: bool
    def __init__(self, check: _Optional[str] = ..., subject: _Optional[str] = ..., code: _Optional[str] = ..., scope: _Optional[str] = ..., message: _Optional[str] = ..., shared: bool = ..., secondary: bool = ..., since: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., until: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., observed: bool = ...) -> None: ...

class RunTestsRequest(_message.Message):
    __slots__ = ("checks", "seconds")
    CHECKS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    checks: _containers.RepeatedScalarFieldContainer[str]
    seconds: float
    def __init__(self, checks: _Optional[_Iterable[str]] = ..., seconds: _Optional[float] = ...) -> None: ...

class RunTestsReply(_message.Message):
    __slots__ = ("progress", "report")
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    progress: ActiveTestProgress
    report: ActiveTestReport
    def __init__(self, progress: _Optional[_Union[ActiveTestProgress, _Mapping]] = ..., report: _Optional[_Union[ActiveTestReport, _Mapping]] = ...) -> None: ...

class GetMeasurementsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ActiveTestProgress(_message.Message):
    __slots__ = ("doing", "done", "step", "planned")
    DOING_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    PLANNED_FIELD_NUMBER: _ClassVar[int]
    doing: str
    done: float
    step: float
    planned: float
    def __init__(self, doing: _Optional[str] = ..., done: _Optional[float] = ..., step: _Optional[float] = ..., planned: _Optional[float] = ...) -> None: ...

class ActiveTestReport(_message.Message):
    __slots__ = ("schema", "nodes", "outliers", "problems", "measurements", "passed", "untested", "notes")
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    OUTLIERS_FIELD_NUMBER: _ClassVar[int]
    PROBLEMS_FIELD_NUMBER: _ClassVar[int]
    MEASUREMENTS_FIELD_NUMBER: _ClassVar[int]
    PASSED_FIELD_NUMBER: _ClassVar[int]
    UNTESTED_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    schema: int
    nodes: _containers.RepeatedScalarFieldContainer[str]
    outliers: _containers.RepeatedCompositeFieldContainer[ComparedMeasurement]
    problems: _containers.RepeatedCompositeFieldContainer[Problem]
    measurements: _containers.RepeatedCompositeFieldContainer[ComparedMeasurement]
    passed: _containers.RepeatedCompositeFieldContainer[Tested]
    untested: _containers.RepeatedCompositeFieldContainer[Untested]
    notes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, schema: _Optional[int] = ..., nodes: _Optional[_Iterable[str]] = ..., outliers: _Optional[_Iterable[_Union[ComparedMeasurement, _Mapping]]] = ..., problems: _Optional[_Iterable[_Union[Problem, _Mapping]]] = ..., measurements: _Optional[_Iterable[_Union[ComparedMeasurement, _Mapping]]] = ..., passed: _Optional[_Iterable[_Union[Tested, _Mapping]]] = ..., untested: _Optional[_Iterable[_Union[Untested, _Mapping]]] = ..., notes: _Optional[_Iterable[str]] = ...) -> None: ...

class ComparedMeasurement(_message.Message):
    __slots__ = ("name", "value", "unit", "better", "setup", "tolerance", "node", "check", "subject", "time", "model", "uuid", "comparison", "expected", "against")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    UNIT_FIELD_NUMBER: _ClassVar[int]
    BETTER_FIELD_NUMBER: _ClassVar[int]
    SETUP_FIELD_NUMBER: _ClassVar[int]
    TOLERANCE_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    CHECK_FIELD_NUMBER: _ClassVar[int]
    SUBJECT_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    UUID_FIELD_NUMBER: _ClassVar[int]
    COMPARISON_FIELD_NUMBER: _ClassVar[int]
    EXPECTED_FIELD_NUMBER: _ClassVar[int]
    AGAINST_FIELD_NUMBER: _ClassVar[int]
    name: str
    value: float
    unit: str
    better: str
    setup: str
    tolerance: float
    node: str
    check: str
    subject: str
    time: _timestamp_pb2.Timestamp
    model: str
    uuid: str
    comparison: str
    expected: float
    against: str
    def __init__(self, name: _Optional[str] = ..., value: _Optional[float] = ..., unit: _Optional[str] = ..., better: _Optional[str] = ..., setup: _Optional[str] = ..., tolerance: _Optional[float] = ..., node: _Optional[str] = ..., check: _Optional[str] = ..., subject: _Optional[str] = ..., time: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., model: _Optional[str] = ..., uuid: _Optional[str] = ..., comparison: _Optional[str] = ..., expected: _Optional[float] = ..., against: _Optional[str] = ...) -> None: ...

class Tested(_message.Message):
    __slots__ = ("node", "check", "subject")
    NODE_FIELD_NUMBER: _ClassVar[int]
    CHECK_FIELD_NUMBER: _ClassVar[int]
    SUBJECT_FIELD_NUMBER: _ClassVar[int]
    node: str
    check: str
    subject: str
    def __init__(self, node: _Optional[str] = ..., check: _Optional[str] = ..., subject: _Optional[str] = ...) -> None: ...

class Untested(_message.Message):
    __slots__ = ("node", "check", "subject", "outcome", "reason")
    NODE_FIELD_NUMBER: _ClassVar[int]
    CHECK_FIELD_NUMBER: _ClassVar[int]
    SUBJECT_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    node: str
    check: str
    subject: str
    outcome: str
    reason: str
    def __init__(self, node: _Optional[str] = ..., check: _Optional[str] = ..., subject: _Optional[str] = ..., outcome: _Optional[str] = ..., reason: _Optional[str] = ...) -> None: ...

class Problem(_message.Message):
    __slots__ = ("node", "check", "subject", "outcome", "code", "message", "shared")
    NODE_FIELD_NUMBER: _ClassVar[int]
    CHECK_FIELD_NUMBER: _ClassVar[int]
    SUBJECT_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    node: str
    check: str
    subject: str
    outcome: str
    code: str
    message: str
    shared: bool
    def __init__(self, node: _Optional[str] = ..., check: _Optional[str] = ..., subject: _Optional[str] = ..., outcome: _Optional[str] = ..., code: _Optional[str] = ..., message: _Optional[str] = ..., shared: bool = ...) -> None: ...
