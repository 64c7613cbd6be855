from google.protobuf import timestamp_pb2 as _timestamp_pb2
from nodevet.api.v1 import agent_pb2 as _agent_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class NodeMessage(_message.Message):
    __slots__ = ("sent", "hello", "standing", "events", "permit_for", "done", "measurements", "norms_for", "test")
    SENT_FIELD_NUMBER: _ClassVar[int]
    HELLO_FIELD_NUMBER: _ClassVar[int]
    STANDING_FIELD_NUMBER: _ClassVar[int]
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    PERMIT_FOR_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    MEASUREMENTS_FIELD_NUMBER: _ClassVar[int]
    NORMS_FOR_FIELD_NUMBER: _ClassVar[int]
    TEST_FIELD_NUMBER: _ClassVar[int]
    sent: _timestamp_pb2.Timestamp
    hello: Hello
    standing: Standing
    events: _containers.RepeatedCompositeFieldContainer[_agent_pb2.Event]
    permit_for: str
    done: Done
    measurements: LatestMeasurements
    norms_for: _containers.RepeatedScalarFieldContainer[str]
    test: OrderedTestState
    def __init__(self, sent: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., hello: _Optional[_Union[Hello, _Mapping]] = ..., standing: _Optional[_Union[Standing, _Mapping]] = ..., events: _Optional[_Iterable[_Union[_agent_pb2.Event, _Mapping]]] = ..., permit_for: _Optional[str] = ..., done: _Optional[_Union[Done, _Mapping]] = ..., measurements: _Optional[_Union[LatestMeasurements, _Mapping]] = ..., norms_for: _Optional[_Iterable[str]] = ..., test: _Optional[_Union[OrderedTestState, _Mapping]] = ...) -> None: ...

class LatestMeasurements(_message.Message):
    __slots__ = ("latest",)
    LATEST_FIELD_NUMBER: _ClassVar[int]
    latest: _containers.RepeatedCompositeFieldContainer[_agent_pb2.ComparedMeasurement]
    def __init__(self, latest: _Optional[_Iterable[_Union[_agent_pb2.ComparedMeasurement, _Mapping]]] = ...) -> None: ...

class OrderedTestState(_message.Message):
    __slots__ = ("order", "progress", "report", "problem")
    ORDER_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    order: str
    progress: _agent_pb2.ActiveTestProgress
    report: _agent_pb2.ActiveTestReport
    problem: str
    def __init__(self, order: _Optional[str] = ..., progress: _Optional[_Union[_agent_pb2.ActiveTestProgress, _Mapping]] = ..., report: _Optional[_Union[_agent_pb2.ActiveTestReport, _Mapping]] = ..., problem: _Optional[str] = ...) -> None: ...

class Norm(_message.Message):
    __slots__ = ("median", "deviation", "count")
    MEDIAN_FIELD_NUMBER: _ClassVar[int]
    DEVIATION_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    median: float
    deviation: float
    count: int
    def __init__(self, median: _Optional[float] = ..., deviation: _Optional[float] = ..., count: _Optional[int] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("node", "version", "boot_id", "host")
    NODE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    BOOT_ID_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    node: str
    version: str
    boot_id: str
    host: str
    def __init__(self, node: _Optional[str] = ..., version: _Optional[str] = ..., boot_id: _Optional[str] = ..., host: _Optional[str] = ...) -> None: ...

class Standing(_message.Message):
    __slots__ = ("verdict", "labels", "facts")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class FactsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    FACTS_FIELD_NUMBER: _ClassVar[int]
    verdict: _agent_pb2.Verdict
    labels: _containers.ScalarMap[str, str]
    facts: _containers.ScalarMap[str, str]
    def __init__(self, verdict: _Optional[_Union[_agent_pb2.Verdict, _Mapping]] = ..., labels: _Optional[_Mapping[str, str]] = ..., facts: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Done(_message.Message):
    __slots__ = ("order", "problem", "events")
    ORDER_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    order: str
    problem: str
    events: int
    def __init__(self, order: _Optional[str] = ..., problem: _Optional[str] = ..., events: _Optional[int] = ...) -> None: ...

class HubMessage(_message.Message):
    __slots__ = ("welcome", "refusal", "orders", "trouble", "name_clash", "norms", "capped")
    class NormsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Norm
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Norm, _Mapping]] = ...) -> None: ...
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    ORDERS_FIELD_NUMBER: _ClassVar[int]
    TROUBLE_FIELD_NUMBER: _ClassVar[int]
    NAME_CLASH_FIELD_NUMBER: _ClassVar[int]
    NORMS_FIELD_NUMBER: _ClassVar[int]
    CAPPED_FIELD_NUMBER: _ClassVar[int]
    welcome: Welcome
    refusal: str
    orders: _containers.RepeatedCompositeFieldContainer[Order]
    trouble: str
    name_clash: str
    norms: _containers.MessageMap[str, Norm]
    capped: str
    def __init__(self, welcome: _Optional[_Union[Welcome, _Mapping]] = ..., refusal: _Optional[str] = ..., orders: _Optional[_Iterable[_Union[Order, _Mapping]]] = ..., trouble: _Optional[str] = ..., name_clash: _Optional[str] = ..., norms: _Optional[_Mapping[str, Norm]] = ..., capped: _Optional[str] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("cursor", "silent_after", "cursor_time", "compares", "caps")
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    SILENT_AFTER_FIELD_NUMBER: _ClassVar[int]
    CURSOR_TIME_FIELD_NUMBER: _ClassVar[int]
    COMPARES_FIELD_NUMBER: _ClassVar[int]
    CAPS_FIELD_NUMBER: _ClassVar[int]
    cursor: int
    silent_after: float
    cursor_time: float
    compares: bool
    caps: bool
    def __init__(self, cursor: _Optional[int] = ..., silent_after: _Optional[float] = ..., cursor_time: _Optional[float] = ..., compares: bool = ..., caps: bool = ...) -> None: ...

class Order(_message.Message):
    __slots__ = ("id", "verb", "words", "seconds_left", "age", "by", "reason", "forget")
    ID_FIELD_NUMBER: _ClassVar[int]
    VERB_FIELD_NUMBER: _ClassVar[int]
    WORDS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_LEFT_FIELD_NUMBER: _ClassVar[int]
    AGE_FIELD_NUMBER: _ClassVar[int]
    BY_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    FORGET_FIELD_NUMBER: _ClassVar[int]
    id: str
    verb: str
    words: _containers.RepeatedScalarFieldContainer[str]
    seconds_left: float
    age: float
    by: str
    reason: str
    forget: bool
    def __init__(self, id: _Optional[str] = ..., verb: _Optional[str] = ..., words: _Optional[_Iterable[str]] = ..., seconds_left: _Optional[float] = ..., age: _Optional[float] = ..., by: _Optional[str] = ..., reason: _Optional[str] = ..., forget: bool = ...) -> None: ...

class GetFleetRequest(_message.Message):
    __slots__ = ("hosts",)
    HOSTS_FIELD_NUMBER: _ClassVar[int]
    hosts: str
    def __init__(self, hosts: _Optional[str] = ...) -> None: ...

class FleetNode(_message.Message):
    __slots__ = ("verdict", "labels", "since", "version", "name_clash")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    SINCE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    NAME_CLASH_FIELD_NUMBER: _ClassVar[int]
    verdict: _agent_pb2.Verdict
    labels: _containers.ScalarMap[str, str]
    since: _timestamp_pb2.Timestamp
    version: str
    name_clash: str
    def __init__(self, verdict: _Optional[_Union[_agent_pb2.Verdict, _Mapping]] = ..., labels: _Optional[_Mapping[str, str]] = ..., since: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., version: _Optional[str] = ..., name_clash: _Optional[str] = ...) -> None: ...

class GetFleetHistoryRequest(_message.Message):
    __slots__ = ("hosts", "since", "until")
    HOSTS_FIELD_NUMBER: _ClassVar[int]
    SINCE_FIELD_NUMBER: _ClassVar[int]
    UNTIL_FIELD_NUMBER: _ClassVar[int]
    hosts: str
    since: _timestamp_pb2.Timestamp
    until: _timestamp_pb2.Timestamp
    def __init__(self, hosts: _Optional[str] = ..., since: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ..., until: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ...) -> None: ...

class FleetEvent(_message.Message):
    __slots__ = ("node", "event")
    NODE_FIELD_NUMBER: _ClassVar[int]
    EVENT_FIELD_NUMBER: _ClassVar[int]
    node: str
    event: _agent_pb2.Event
    def __init__(self, node: _Optional[str] = ..., event: _Optional[_Union[_agent_pb2.Event, _Mapping]] = ...) -> None: ...
