"""The public interface: one line for each thing that the user docs show and nodevet has, in the user's own words.

Run this file to add what is new to `pinned/`. It never removes a line.
"""

import importlib
import inspect
import re
import subprocess
import sys
import typing
from pathlib import Path

import click
import msgspec
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from prometheus_client.parser import text_string_to_metric_families

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])

from agents import nodevet as run
from interface import manual, samples

from nodevet.api.client import Client
from nodevet.cli import app
from nodevet.model import GROUPS

PINNED = Path(__file__).with_name("pinned")
SOURCE = manual.ROOT / "src/nodevet"
JSON_TYPES = {bool: "bool", int: "int", float: "float", str: "str", list: "list", dict: "object"}
INSIDE_NOT_SHOWN = (".brake", ".causes", ".counts", ".earlier", ".incidents", ".labels")
# The page that describes each module's names, and how a page writes a member of each class.
MODULES = {"api.client": "api", "api.hub_client": "steering"} | dict.fromkeys(
    ("checks", "config", "host", "model"), "writing-a-check"
)
MEMBERS = {
    "Client": r"(?:`|client\.)(\w+)",
    "Check": r"(?:\| `(?:async |self\.)?|def )(\w+)",
    "Host": r"host\.(\w+)",
    "Subject": r"Subject\.(\w+)",
}


def commands(command=app.nodevet, path="nodevet"):
    """What `--help` lists, since the manual sends its reader there."""
    yield path
    context = click.Context(command)
    for place, each in enumerate(each for each in command.params if isinstance(each, click.Argument)):
        yield f"{path} argument {place + 1}{' ...' * (each.nargs < 0)}{' (required)' * each.required}"
    for each in (each for each in command.params if isinstance(each, click.Option) and not each.hidden):
        for name in (*each.opts, *each.secondary_opts):
            yield f"{path} {name}{' VALUE' * (not each.is_flag)}{' (required)' * each.required}"
            yield from (f"{path} {name} {choice}" for choice in getattr(each.type, "choices", ()))
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield from commands(command.get_command(context, name), f"{path} {name}")
    if path == "nodevet nhc":  # it has NHC's own parser
        for flags, value in re.findall(r"^  (-\S+(?: -\w)?)( [A-Z]+\b)?", run("nhc", "-h").stdout, re.MULTILINE):
            yield from (f"{path} {flag}{' VALUE' * bool(value)}" for flag in flags.split(", "))


def configuration():
    tables = subprocess.run([sys.executable, Path(__file__).with_name("tables.py")], capture_output=True, text=True)
    assert tables.returncode == 0, tables.stderr
    yield from tables.stdout.splitlines()
    # These two pages are generated, and a test holds them current.
    defaults = manual.sections("checks")["Default checks"]
    for name, kind in re.findall(r"^\| `(\w+)` \| \[`(\w+)`", defaults, re.MULTILINE):
        yield f"default check {name}: {kind}"
    yield from (f"rule {name}" for name, _ in _kernel_rules())
    yield from (f"group {name}" for name in GROUPS if name in manual.words())


def _kernel_rules():
    """Each rule's name, and its code if it has one."""
    faults, _, harmless = manual.sections("kernel-rules")["Built-in rules"].partition("| Rule | Excuses")
    row = re.compile(r"^\| `([\w-]+)`(?: \(code `(.+?)`)?", re.MULTILINE)
    yield from ((name, code or name) for name, code in row.findall(faults))
    yield from ((name, None) for name, _ in row.findall(harmless))


def json_keys():
    """Many outputs hold a verdict or an event. Those two are spelled out once, from what the Python client gives."""
    verdict = typing.get_type_hints(Client.verdict)["return"]
    (event,) = typing.get_args(typing.get_type_hints(Client.events)["return"])
    shared = {"verdict": msgspec.inspect.type_info(verdict), "event": msgspec.inspect.type_info(event)}
    for name, info in shared.items():
        yield from _declared_keys(info, name, manual.words("verdict"))
    keys = {name: {field.encode_name for field in info.fields} for name, info in shared.items()}
    for source, (output, pages) in samples.collect().json.items():
        yield from _sampled_keys(output, f"{source}: ", manual.words(*pages), keys)


def _declared_keys(info, path, shown):
    if isinstance(info, msgspec.inspect.StructType):
        for field in info.fields:
            if field.encode_name in shown:
                yield from _declared_keys(field.type, f"{path}.{field.encode_name}", shown)
    elif isinstance(info, msgspec.inspect.UnionType):
        for each in info.types:
            yield from _declared_keys(each, path, shown)
    elif isinstance(info, msgspec.inspect.CollectionType):
        yield from _declared_keys(info.item_type, f"{path}[]", shown)
    elif isinstance(info, msgspec.inspect.EnumType):
        yield from (f"{path} = {member.value}" for member in info.cls if member.value in shown)
    else:
        yield f"{path} ({type(info).__name__.removesuffix('Type').lower()})"


def _sampled_keys(value, path, shown, shared):
    if path.endswith(INSIDE_NOT_SHOWN):
        yield f"{path} ({JSON_TYPES[type(value)]})"
    elif isinstance(value, dict):
        name = next((name for name, keys in shared.items() if keys <= value.keys()), None)
        yield f"{path.strip()} ({name or 'object'})"
        for key in (value.keys() - shared.get(name, set())) & shown:
            yield from _sampled_keys(value[key], f"{path}.{key}", shown, shared)
    else:
        yield f"{path.strip()} ({JSON_TYPES.get(type(value), 'may be null')})"
        for item in value if isinstance(value, list) else ():
            yield from _sampled_keys(item, f"{path}[]", shown, shared)


def codes():
    """The documented codes, as long as the source still spells them."""
    source = "".join(path.read_text() for path in SOURCE.rglob("*.py"))
    of_kinds = {code for _, code in _kernel_rules()}
    for kind, section in manual.kinds().items():
        for code in re.findall(r"`([\w-]+)`", section.partition("Codes:")[2].partition("\n\n")[0]):
            of_kinds.add(code)
            if f'"{code}"' in source or f'f"{code.partition("-")[0]}-{{' in source:
                yield f"{kind}: {code}"
    yield from (f"kernel_log: {code}" for _, code in _kernel_rules() if code)
    # Elsewhere a code is known by its look: of a fault, an event, a lint or a lease's phase.
    for code in set(re.findall(r"`((?!nvidia-|system-node-)[a-z]+(?:-[a-z0-9]+)+)`", manual.code())) - of_kinds:
        if f'"{code}"' in source:
            yield f"other: {code}"


def metrics():
    shown = manual.words("metrics", "hub")
    for family in text_string_to_metric_families(samples.collect().metrics):
        for sample in family.samples:
            if sample.name.startswith("nodevet_") and {sample.name, sample.name.removeprefix("nodevet_hub_")} & shown:
                yield f"{sample.name}{{{','.join(sorted(sample.labels))}}} {family.type}"


def routes():
    return samples.collect().routes


def protocols():
    """Ours and NVRx's. The kubelet's are Kubernetes' to promise."""
    return (line for line in every_protocol() if line.startswith(("nodevet.", "nvhcd.")))


def every_protocol():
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
    for name, page in MODULES.items():
        module, code = importlib.import_module(f"nodevet.{name}"), manual.code(page)
        # A bare word counts only if it is a class's, so that `run` in a sentence pins no function of that name.
        shown = re.findall(r"\b[A-Z]\w+|(?<![.\w])\w+(?=\()", code)
        for key in set(shown) & set(getattr(module, "__all__", None) or _defined_in(module)):
            yield from _python_name(f"nodevet.{name}.{key}", value := getattr(module, key), code)
            for member in set(re.findall(MEMBERS[key], manual.text(page))) & set(dir(value)) if key in MEMBERS else ():
                yield from _python_name(f"nodevet.{name}.{key}.{member}", getattr(value, member), code)
    for path in (manual.ROOT / "examples").glob("*.yaml"):
        for module, name in re.findall(r"module: (nodevet\S+)\.(\w+)", path.read_text()):
            if f"class {name}(" in (SOURCE.parent / f"{module.replace('.', '/')}.py").read_text():  # it imports Ray
                yield f"{module}.{name}"


def _defined_in(module):
    """Also what a package takes from its own modules, as `nodevet.model` does."""
    homes = {key: f"{getattr(value, '__module__', '')}." for key, value in vars(module).items()}
    return [key for key, home in homes.items() if home.startswith(f"{module.__name__}.")]


def _python_name(name, value, code):
    """The name, and for a function the parameters that the page's calls of it show."""
    yield name
    if not (inspect.isfunction(value) or inspect.ismethod(value)):
        return
    parameters = [each for each in inspect.signature(value).parameters.values() if each.name != "self"]
    required = [each for each in parameters if each.default is each.empty and each.kind is not each.VAR_POSITIONAL]
    yield f"{name}: {'async, ' * inspect.iscoroutinefunction(value)}{len(required)} required"
    shown = re.findall(r"\w+", " ".join(re.findall(rf"\b{name.rpartition('.')[2]}\(([^()]*)", code)))
    for place, each in enumerate(parameters, 1):
        if each.name in shown:
            yield f"{name}({'by name' if each.kind is each.KEYWORD_ONLY else place}: {each.name})"


PARTS = {
    part.__name__: part for part in (commands, configuration, json_keys, codes, metrics, routes, protocols, python)
}


def pinned(part):
    path = PINNED / f"{part}.txt"
    return set(path.read_text().splitlines()) if path.exists() else set()


if __name__ == "__main__":
    for part, lines in PARTS.items():
        (PINNED / f"{part}.txt").write_text("".join(f"{line}\n" for line in sorted({*pinned(part), *lines()})))
