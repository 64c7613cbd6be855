"""Digests of the configuration that is in effect, one for each table, by which the hub sees which tables differ."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path

import msgspec
from msgspec import Struct

from nodevet.agent.settings import Settings
from nodevet.api.endpoint import Endpoint
from nodevet.checks import Check
from nodevet.config.groups import Group
from nodevet.model.facts import CONFIG
from nodevet.runtime.digest import sha256_hex

MAX_CHECKS = 120  # with a digest each; the others share one
# What is a node's own, or a credential. So is all of [tls].
_LEFT_OUT = {
    "agent": ("node", "endpoint", "state_dir", "root", "driver_root"),
    "fleet": ("endpoint", "ca", "cert", "key", "token_file"),
    "notify": ("urls", "urls_file", "webhook", "webhook_file", "webhook_token_file"),
    "metrics": ("endpoint",),
    "kubernetes": ("kubeconfig",),
}
_SETS = ("groups", "ignore", "device", "exclude", "address", "driver", "vbios", "type", "options", "startup_taints")


def digest_tables(settings: Settings) -> dict[str, str]:
    named = {name: getattr(settings, name) for name in ("agent", "fleet", "metrics", "repair", "tests", "notify")}
    tables: dict[str, object] = {
        name: _read_options(options, _LEFT_OUT.get(name, ()), with_paths=False)
        for name, options in (named | settings.schedulers).items()
        if options is not None
    }
    checks = sorted(_read_checks(settings.checks).items())
    tables |= {f"checks.{name}": options for name, options in checks[:MAX_CHECKS]}
    if more := checks[MAX_CHECKS:]:
        tables["checks (the rest)"] = more
    own = _match_own_words(settings)
    return {f"{CONFIG}{name}": _digest(options, own) for name, options in tables.items()}


def _read_checks(checks: Mapping[str, Check]) -> dict[str, object]:
    tables: dict[str, object] = {}
    nhc_lines: dict[str, list[str]] = {}
    for name, check in checks.items():
        if check.kind == "nhc":  # each line is a check, whose last group is its table
            options = _read_options(check, ("hosts", "lines", "path", "scripts", "sysconfig"))
            nhc_lines.setdefault(check.groups[-1], []).append(f"{check.source} {_encode(options)}")
        else:
            tables[name] = check.kind, _read_options(check, ("hosts",))
    return tables | {name: sorted(lines) for name, lines in nhc_lines.items()}


def _read_options(options: Struct, left_out: Collection[str], *, with_paths: bool = True) -> dict[str, object]:
    """The options that are not at their defaults, so that one which a newer release adds makes no difference."""
    found: dict[str, object] = {}
    for field in msgspec.structs.fields(options):
        if field.name in left_out:
            continue
        default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
        if (value := getattr(options, field.name)) == default:
            continue
        if not with_paths and isinstance(value, Path | Endpoint | Group):
            value = "set"
        found[field.name] = sorted(map(str, value)) if field.name in _SETS and isinstance(value, tuple) else value
    return found


def _match_own_words(settings: Settings) -> re.Pattern[str]:
    """Matches the node's name and its own folders."""
    agent = settings.agent
    folders = {agent.state_dir, agent.root, *(file.parent for file in settings.files[:1])} - {Path("/")}
    words = sorted([*map(str, folders), agent.node], key=len, reverse=True)
    return re.compile(rf"(?<![A-Za-z0-9])(?:{'|'.join(map(re.escape, words))})(?![A-Za-z0-9])")


def _digest(options: object, own_words: re.Pattern[str]) -> str:
    """The digest without the node's own words and, if that is another, the digest with them."""
    text = _encode(options)
    digests = (sha256_hex(each.encode(errors="replace"))[:8] for each in (own_words.sub("", text), text))
    return " ".join(dict.fromkeys(digests))


def _encode(value: object) -> str:
    """Spells a value in the same way in every process. A plug-in's options may be of any type."""
    if isinstance(value, Struct):
        value = msgspec.structs.asdict(value)
    if isinstance(value, Mapping):
        return "{" + ", ".join(sorted(f"{key}: {_encode(each)}" for key, each in value.items())) + "}"
    if isinstance(value, set | frozenset):
        return _encode(sorted(map(_encode, value)))
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_encode, value)) + "]"
    if isinstance(value, int | float):  # a duration or a size may round when it is printed
        return repr(value + 0)
    return repr(re.sub(r" at 0x[0-9a-f]+>", ">", str(value)))
