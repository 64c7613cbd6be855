"""A DRA driver that prepares any claim at once, so that the real kubelet reports the claim's devices."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
from google.protobuf import empty_pb2, unknown_fields


def _message(*fields):
    """Encodes (number, text or bytes) pairs, each shorter than 16 KiB."""
    encoded = b""
    for number, value in fields:
        data = value.encode() if isinstance(value, str) else value
        encoded += bytes([number << 3 | 2, len(data) & 127 | 128, len(data) >> 7]) + data
    return encoded


def _values(message, number):
    fields = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message))
    return [field.data for field in fields if field.field_number == number]


@contextmanager
def dra_driver(kube, name):
    socket = "/var/lib/kubelet/plugins_registry/test.sock"

    def prepared(claim):
        allocation = kube.get("resourceclaim", _values(claim, 3)[0].decode())["status"]["allocation"]
        results = allocation["devices"]["results"]
        return _message(*((1, _message((1, r["request"]), (2, r["pool"]), (3, r["device"]))) for r in results))

    def for_each_claim(answer):
        def method(request, _):
            return _message(*((1, _message((1, _values(c, 2)[0]), (2, answer(c)))) for c in _values(request, 1)))

        return method

    services = {
        "pluginregistration.Registration": {
            "GetInfo": lambda *_: _message((1, "DRAPlugin"), (2, name), (3, socket), (4, "v1.DRAPlugin")),
            "NotifyRegistrationStatus": lambda *_: b"",
        },
        "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin": {
            "NodePrepareResources": for_each_claim(prepared),
            "NodeUnprepareResources": for_each_claim(lambda _: b""),
        },
    }
    handlers = [
        grpc.method_handlers_generic_handler(
            service, {call: grpc.unary_unary_rpc_method_handler(method) for call, method in methods.items()}
        )
        for service, methods in services.items()
    ]
    server = grpc.server(ThreadPoolExecutor(4), handlers)
    server.add_insecure_port(f"unix://{kube.path(socket)}")
    server.start()
    try:
        yield
    finally:
        server.stop(None).wait()
