"""The public interface, as one line for each thing that a site may rely on.

Run this file to add what is new to `pinned/`. It never removes a line.
"""

import ast
import contextlib
import enum
import importlib
import inspect
import re
import string
import tempfile
from datetime import UTC, datetime
from pathlib import Path

import click
import msgspec
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

import nodevet
from nodevet import model
from nodevet.agent import mirror, settings
from nodevet.agent.diagnosis import Remark
from nodevet.agent.server import metrics as agent_metrics
from nodevet.api import client, fleet, insights, leases
from nodevet.api.endpoint import Tls
from nodevet.api.hub_access import FleetOptions
from nodevet.checks import Check
from nodevet.checks.defaults import DEFAULTS
from nodevet.checks.kernel.meaning import Rule, Xid
from nodevet.checks.kernel.rules import Rules
from nodevet.checks.kernel.scan import HostVerdict
from nodevet.checks.registry import ENTRY_POINTS, built_in_kinds
from nodevet.cli import app, wiring
from nodevet.host import Host
from nodevet.hub import serve
from nodevet.hub.core import Hub
from nodevet.hub.options import HubOptions
from nodevet.hub.server import metrics as hub_metrics
from nodevet.nhc.builtins import NAMES
from nodevet.nhc.invocation import BadOption, Invocation
from nodevet.notify.notice import Notice
from nodevet.notify.options import NotifyOptions
from nodevet.schedulers.slurm import drains

PINNED = Path(__file__).with_name("pinned")
SOURCE = Path(nodevet.__file__).parent
FOR_PLUG_INS = {  # their other members are the agent's own
    Check: ("run", "watch", "release", "preflight", "labels", "notes", "timeout"),
    Host: ("read", "path", "folders", "run", "which", "once"),
}


def commands(command=app.nodevet, path="nodevet"):
    yield path
    context = click.Context(command)
    for place, each in enumerate(each for each in command.params if isinstance(each, click.Argument)):
        yield f"{path} argument {place + 1}{' ...' * (each.nargs < 0)}{' (required)' * each.required}"
    for each in (each for each in command.params if isinstance(each, click.Option)):
        for name in (*each.opts, *each.secondary_opts):
            yield f"{path} {name}{' VALUE' * (not each.is_flag)}{' (required)' * each.required}"
            yield from (f"{path} {name} {choice}" for choice in getattr(each.type, "choices", ()))
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield from commands(command.get_command(context, name), f"{path} {name}")
    if path == "nodevet nhc":  # it has NHC's own parser
        for flag in (*(f"-{letter}" for letter in string.ascii_letters), "--lint", "--json"):
            with contextlib.suppress(BadOption):
                yield f"{path} {flag}{' VALUE' * (not Invocation.parse([flag, 'A=1'], 'nhc').words)}"


def configuration():
    tables = {"agent": settings.AgentOptions, "metrics": settings.MetricsOptions, "repair": settings.RepairOptions}
    tables |= {"tls": Tls, "fleet": FleetOptions, "notify": NotifyOptions, "hub": HubOptions}
    assert set(settings.TABLES) <= {*tables, "checks"}
    tables |= {name: wiring.part(name).Options for name in wiring.SCHEDULERS}
    tables |= {"checks.*": Check, "rules.*": Rule, "xids.*": Xid}
    tables |= {f"checks.*({name})": kind for name, kind in built_in_kinds().items()}
    for table, options in tables.items():
        yield f"[{table}]"
        for field in msgspec.structs.fields(options):
            if "(" not in table or field.name not in Check.__struct_fields__:
                yield f"[{table}] {field.name}{' (required)' * field.required}"
                yield from (f"[{table}] {field.name} = {word}" for word in _words(field.type))
    yield from (f"default check {name}: {options['kind']}" for name, options in DEFAULTS.items())
    yield from (f"group {name}" for name in model.GROUPS)
    yield from (f"rule {name}" for name in Rules.load().rules)


def _words(annotation):
    if isinstance(annotation, enum.EnumType):
        return list(annotation)
    inner = getattr(annotation, "__args__", ())
    return [word for each in inner for word in ([each] if isinstance(each, str) else _words(each))]


def json_keys():
    structs = [model.Verdict, HostVerdict, model.Event, model.Blame, client.Change, Remark, Notice]
    for module in (fleet, insights, leases):
        structs += [each for each in _defined_in(module).values() if isinstance(each, msgspec.StructMeta)]
    lines = set()
    for struct in structs:
        _json_type(msgspec.inspect.type_info(struct), lines)
    yield from lines
    for path, call in _calls("cli", "hub/server"):  # the few objects that are made on the spot
        if ast.unparse(call.func) in ("output.json", "http.json", "json"):
            keys = [key for each in ast.walk(call) if isinstance(each, ast.Dict) for key in each.keys]
            yield from (f"{path.stem}: {key.value}" for key in keys)


def _json_type(info, lines):
    """Its name. The keys of each struct in it, and the words of each enum, are added to `lines`."""
    if isinstance(info, msgspec.inspect.StructType | msgspec.inspect.EnumType):
        name = f"{info.cls.__module__.rpartition('.')[2]}.{info.cls.__name__}"
        if isinstance(info, msgspec.inspect.EnumType):
            lines.update(f"{name} = {word}" for word in info.cls)
        else:
            lines.update([f"{name}.{field.encode_name}: {_json_type(field.type, lines)}" for field in info.fields])
        return name
    if isinstance(info, msgspec.inspect.UnionType):
        return " or ".join(_json_type(each, lines) for each in info.types)
    if isinstance(info, msgspec.inspect.CollectionType):
        return f"list of {_json_type(info.item_type, lines)}"
    if isinstance(info, msgspec.inspect.DictType):
        return f"map of {_json_type(info.value_type, lines)}"
    return type(info).__name__.removesuffix("Type").lower()


def codes():
    """A kind's are those that it documents, as long as the source still spells them."""
    spelled = "".join(path.read_text() for folder in ("checks", "host") for path in (SOURCE / folder).rglob("*.py"))
    for name, kind in built_in_kinds().items():
        for code in re.findall(r"`([\w-]+)`", kind.__doc__.partition("Codes:")[2]):
            if f'"{code}"' in spelled or f'f"{code.partition("-")[0]}-{{' in spelled:
                yield f"{name}: {code}"
    yield from (f"kernel_log: {rule.code}" for rule in Rules.load().rules.values() if rule.severity != "harmless")
    yield from (f"nhc: {name}" for name in NAMES if name.startswith("check_"))
    own = {mirror.UNREAD, drains.INHERITED, fleet.SILENT}
    for path in (SOURCE / "agent/ledger.py", SOURCE / "api/client.py"):
        own.update(re.findall(r'code: str = "(.+?)"', path.read_text()))
    for _, call in _calls("agent", "cli", "hub", "policy", "schedulers"):
        told = call.args[:3] if ast.unparse(call.func).endswith((".warn", ".tell", "_action", "warned")) else []
        for value in (*told, *(each.value for each in call.keywords if each.arg == "code")):
            choices = [value.body, value.orelse] if isinstance(value, ast.IfExp) else [value]
            own.update(each.value for each in choices if isinstance(each, ast.Constant))
    yield from (f"fault or event: {code}" for code in own if re.fullmatch(r"[a-z-]+", str(code)))


@contextlib.contextmanager
def _hub():
    with tempfile.TemporaryDirectory() as folder:
        hub = Hub(HubOptions(state_dir=Path(folder)))
        with contextlib.closing(hub.store.database):
            yield hub


def metrics():
    about = dict.fromkeys(("check", "subject", "code", "severity", "scope", "remedy", "message", "clears_on"), "")
    faults, gpus = [model.Fault(since=datetime.now(UTC), **about)], [model.Gpu("", model.State.HEALTHY)]
    checks = [model.CheckResult("", model.Outcome.PASS)]
    verdict = model.Verdict(node="", state=model.State.HEALTHY, faults=faults, checks=checks, gpus=gpus)
    with _hub() as hub:
        for family in (*agent_metrics._Metrics(verdict).collect(), *hub_metrics._Metrics(hub, ["a"]).collect()):
            assert family.samples, f"{family.name} needs a sample here"
            yield from (f"{each.name}{{{','.join(sorted(each.labels))}}} {family.type}" for each in family.samples)


def routes():
    with _hub() as hub:
        for route in serve.routes(hub, []):
            if not route.path.startswith("/page/"):  # only the page's own scripts ask for those
                yield from (f"{method} {route.path}" for method in route.methods - {"HEAD"})


def protocols():
    for path in SOURCE.rglob("*.proto"):
        module = ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts) + "_pb2"
        file = FileDescriptorProto.FromString(importlib.import_module(module).DESCRIPTOR.serialized_pb)
        yield from _messages(file.package, file.message_type, file.enum_type)
        for service in file.service:
            for m in service.method:
                takes, gives = "stream " * m.client_streaming, "stream " * m.server_streaming
                yield f"{file.package}.{service.name}/{m.name}({takes}{m.input_type}) {gives}{m.output_type}"


def _messages(scope, messages, enums):
    yield from (f"{scope}.{each.name}.{value.name} = {value.number}" for each in enums for value in each.value)
    for message in messages:
        yield (name := f"{scope}.{message.name}")
        for field in message.field:
            kind = field.type_name or FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
            how = "repeated " * (field.label == field.LABEL_REPEATED) + "optional " * field.proto3_optional
            yield f"{name}.{field.name} = {field.number}: {how}{kind}"
        yield from _messages(name, message.nested_type, message.enum_type)


def python():
    yield f"entry points {ENTRY_POINTS}"
    for name in ("api.client", "checks", "host", "config", "model"):
        module = importlib.import_module(f"nodevet.{name}")
        classes = [key for key, value in _defined_in(module).items() if isinstance(value, type)]
        names = (
            ["Amount", "Duration", "OptionError", "Size"] if name == "config" else getattr(module, "__all__", classes)
        )
        for key in names:
            yield from _python(f"{module.__name__}.{key}", getattr(module, key))


def _python(name, value):
    yield name
    if inspect.isfunction(value) or inspect.ismethod(value):
        yield from [f"{name} is async"] * inspect.iscoroutinefunction(value)
        parameters = [each for each in inspect.signature(value).parameters.values() if each.name != "self"]
        for place, each in enumerate(parameters, 1):
            where = "by name" if each.kind is each.KEYWORD_ONLY else place
            rest = each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
            yield f"{name}({where}: {'*' * rest}{each.name}{'=' * (each.default is not each.empty)})"
    elif isinstance(value, type):
        for key in FOR_PLUG_INS.get(value) or vars(value):
            if not key.startswith("_") or (key == "__init__" and value is client.Client):
                yield from _python(f"{name}.{key}", getattr(value, key))


def _defined_in(module):
    public = {key: value for key, value in vars(module).items() if not key.startswith("_")}
    return {key: value for key, value in public.items() if getattr(value, "__module__", "") == module.__name__}


def _calls(*folders):
    for path in (path for folder in folders for path in (SOURCE / folder).rglob("*.py")):
        yield from ((path, node) for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Call))


PARTS = {
    part.__name__: part for part in (commands, configuration, json_keys, codes, metrics, routes, protocols, python)
}


def pinned(part):
    path = PINNED / f"{part}.txt"
    return set(path.read_text().splitlines()) if path.exists() else set()


if __name__ == "__main__":
    for part, lines in PARTS.items():
        (PINNED / f"{part}.txt").write_text("".join(f"{line}\n" for line in sorted({*pinned(part), *lines()})))
