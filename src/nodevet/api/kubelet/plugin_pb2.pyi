from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Nothing(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Introduction(_message.Message):
    __slots__ = ("version", "socket", "resource", "abilities")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SOCKET_FIELD_NUMBER: _ClassVar[int]
    RESOURCE_FIELD_NUMBER: _ClassVar[int]
    ABILITIES_FIELD_NUMBER: _ClassVar[int]
    version: str
    socket: str
    resource: str
    abilities: Abilities
    def __init__(self, version: _Optional[str] = ..., socket: _Optional[str] = ..., resource: _Optional[str] = ..., abilities: _Optional[_Union[Abilities, _Mapping]] = ...) -> None: ...

class Abilities(_message.Message):
    __slots__ = ("prefers",)
    PREFERS_FIELD_NUMBER: _ClassVar[int]
    prefers: bool
    def __init__(self, prefers: bool = ...) -> None: ...

class Devices(_message.Message):
    __slots__ = ("devices",)
    class Numa(_message.Message):
        __slots__ = ("id",)
        ID_FIELD_NUMBER: _ClassVar[int]
        id: int
        def __init__(self, id: _Optional[int] = ...) -> None: ...
    class Topology(_message.Message):
        __slots__ = ("nodes",)
        NODES_FIELD_NUMBER: _ClassVar[int]
        nodes: _containers.RepeatedCompositeFieldContainer[Devices.Numa]
        def __init__(self, nodes: _Optional[_Iterable[_Union[Devices.Numa, _Mapping]]] = ...) -> None: ...
    class Device(_message.Message):
        __slots__ = ("id", "health", "topology")
        ID_FIELD_NUMBER: _ClassVar[int]
        HEALTH_FIELD_NUMBER: _ClassVar[int]
        TOPOLOGY_FIELD_NUMBER: _ClassVar[int]
        id: str
        health: str
        topology: Devices.Topology
        def __init__(self, id: _Optional[str] = ..., health: _Optional[str] = ..., topology: _Optional[_Union[Devices.Topology, _Mapping]] = ...) -> None: ...
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    devices: _containers.RepeatedCompositeFieldContainer[Devices.Device]
    def __init__(self, devices: _Optional[_Iterable[_Union[Devices.Device, _Mapping]]] = ...) -> None: ...

class Choices(_message.Message):
    __slots__ = ("containers",)
    class Choice(_message.Message):
        __slots__ = ("available", "required", "size")
        AVAILABLE_FIELD_NUMBER: _ClassVar[int]
        REQUIRED_FIELD_NUMBER: _ClassVar[int]
        SIZE_FIELD_NUMBER: _ClassVar[int]
        available: _containers.RepeatedScalarFieldContainer[str]
        required: _containers.RepeatedScalarFieldContainer[str]
        size: int
        def __init__(self, available: _Optional[_Iterable[str]] = ..., required: _Optional[_Iterable[str]] = ..., size: _Optional[int] = ...) -> None: ...
    CONTAINERS_FIELD_NUMBER: _ClassVar[int]
    containers: _containers.RepeatedCompositeFieldContainer[Choices.Choice]
    def __init__(self, containers: _Optional[_Iterable[_Union[Choices.Choice, _Mapping]]] = ...) -> None: ...

class Selections(_message.Message):
    __slots__ = ("containers",)
    class Selection(_message.Message):
        __slots__ = ("ids",)
        IDS_FIELD_NUMBER: _ClassVar[int]
        ids: _containers.RepeatedScalarFieldContainer[str]
        def __init__(self, ids: _Optional[_Iterable[str]] = ...) -> None: ...
    CONTAINERS_FIELD_NUMBER: _ClassVar[int]
    containers: _containers.RepeatedCompositeFieldContainer[Selections.Selection]
    def __init__(self, containers: _Optional[_Iterable[_Union[Selections.Selection, _Mapping]]] = ...) -> None: ...

class Grants(_message.Message):
    __slots__ = ("containers",)
    class Node(_message.Message):
        __slots__ = ("container_path", "host_path", "permissions")
        CONTAINER_PATH_FIELD_NUMBER: _ClassVar[int]
        HOST_PATH_FIELD_NUMBER: _ClassVar[int]
        PERMISSIONS_FIELD_NUMBER: _ClassVar[int]
        container_path: str
        host_path: str
        permissions: str
        def __init__(self, container_path: _Optional[str] = ..., host_path: _Optional[str] = ..., permissions: _Optional[str] = ...) -> None: ...
    class Cdi(_message.Message):
        __slots__ = ("name",)
        NAME_FIELD_NUMBER: _ClassVar[int]
        name: str
        def __init__(self, name: _Optional[str] = ...) -> None: ...
    class Grant(_message.Message):
        __slots__ = ("env", "nodes", "cdi")
        class EnvEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: str
            def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
        ENV_FIELD_NUMBER: _ClassVar[int]
        NODES_FIELD_NUMBER: _ClassVar[int]
        CDI_FIELD_NUMBER: _ClassVar[int]
        env: _containers.ScalarMap[str, str]
        nodes: _containers.RepeatedCompositeFieldContainer[Grants.Node]
        cdi: _containers.RepeatedCompositeFieldContainer[Grants.Cdi]
        def __init__(self, env: _Optional[_Mapping[str, str]] = ..., nodes: _Optional[_Iterable[_Union[Grants.Node, _Mapping]]] = ..., cdi: _Optional[_Iterable[_Union[Grants.Cdi, _Mapping]]] = ...) -> None: ...
    CONTAINERS_FIELD_NUMBER: _ClassVar[int]
    containers: _containers.RepeatedCompositeFieldContainer[Grants.Grant]
    def __init__(self, containers: _Optional[_Iterable[_Union[Grants.Grant, _Mapping]]] = ...) -> None: ...
