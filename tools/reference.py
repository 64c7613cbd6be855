"""Writes the pages of docs/ that come from the source. `make reference` runs it, and a test holds them current."""

import ast
import inspect
import itertools
import json
import os
import re
from importlib.metadata import distribution
from pathlib import Path
from string import Template

import msgspec

from nodevet.checks import Check
from nodevet.checks.defaults import DEFAULTS
from nodevet.checks.kernel.meaning import Meaning, Rule, Xid
from nodevet.checks.kernel.patterns import PIECES
from nodevet.checks.kernel.rules import UNKNOWN_XID, Rules
from nodevet.checks.kernel.xids import ACTIONS
from nodevet.checks.registry import ENTRY_POINTS, built_in_kinds
from nodevet.config import Amount, Duration, Size

DOCS = Path(__file__).parent.parent / "docs"
FOLDER = DOCS / "reference"
NOTICE = "<!-- Written by `make reference` from the source. -->"
CHECKS_OPENING = """\
# Choose a check and its options

To add a check, find its kind on this page, and write a `[checks.NAME]` table with that `kind`. To change a default
check, use its name and leave `kind` out:

```toml
[checks.local]             # a new check
kind = "disk_space"
path = "/local"
min_free = "500GB"

[checks.disk]              # a default check, changed
severity = "critical"
```

Run `nodevet doctor` to check the file, and then reload the agent. [Configuration](configuration.md) says where the
file goes, and how to write durations and sizes."""


def pages():
    texts = {"checks.md": checks_page(), "kernel-rules.md": kernel_rules_page()}
    return {FOLDER / name: re.sub(r"(?<=\]\()[\w-]+\.md", path_to, text) for name, text in texts.items()}


def path_to(link):
    """The source links to a page by its name alone."""
    (page,) = DOCS.rglob(link[0])
    return os.path.relpath(page, FOLDER)


def shipped_kinds():
    """The built-in kinds and nodevet's own plug-ins, by name."""
    plug_ins = {each.name: each.load() for each in distribution("nodevet").entry_points.select(group=ENTRY_POINTS)}
    return dict(sorted((built_in_kinds() | plug_ins).items()))


def checks_page():
    common = {field.name: field for field in msgspec.structs.fields(Check)}
    defaults = [
        (f"`{name}`", f"[`{options['kind']}`](#{options['kind']})", settings({**options, "kind": None}))
        for name, options in DEFAULTS.items()
    ]
    parts = [
        f"{NOTICE}\n\n{CHECKS_OPENING}",
        "## Default checks",
        "These checks run even if you configure nothing. Some of them judge a counter by how fast it grows. Only a\n"
        "running agent can see that.",
        table(("Name", "Kind", "Options"), defaults),
        "## Options of every kind",
        options_table(Check, common.values()),
        'A check in `deep` has other defaults: `timeout = "30m"`, `fail_after = 1` and `recover_after = 1`.',
    ]
    for name, kind in shipped_kinds().items():
        fields = msgspec.structs.fields(kind)
        differing = {f.name: f.default for f in fields if f.name in common and f.default != common[f.name].default}
        own = [field for field in fields if field.name not in common]
        parts += [f"## {name}", inspect.cleandoc(kind.__doc__), options_table(kind, own) if own else ""]
        parts.append(f"Its defaults: {settings(differing)}." if differing else "")
    return "\n\n".join(filter(None, parts)) + "\n"


def kernel_rules_page():
    rules, shared = Rules.load(), msgspec.structs.fields(Meaning)
    numbers = {}
    for number, xid in rules.xids.items():
        numbers.setdefault(xid, []).append("any other" if number == UNKNOWN_XID else number)

    def own_keys(kind):
        return options_table(kind, [f for f in msgspec.structs.fields(kind) if f.name not in Meaning.__struct_fields__])

    text = Template(Path(__file__).with_name("kernel-rules.md.in").read_text()).substitute(
        shared_keys=options_table(Meaning, shared),
        rule_keys=own_keys(Rule),
        xid_keys=own_keys(Xid),
        pieces=table(("Piece", "Stands for"), [(f"`%{{{name}}}`", f"`{text}`") for name, text in PIECES.items()]),
        rules=table(
            ("Rule", "Subject", "Message", "Is", "Remedy", "Also clears on"),
            [rule_row(name, rule) for name, rule in rules.rules.items() if rule.severity != "harmless"],
        ),
        harmless=table(
            ("Rule", "Excuses", "For"),
            [
                (f"`{name}`", ", ".join(f"`{code}`" for code in rule.excuses), str(rule.lasts) if rule.excuses else "")
                for name, rule in rules.rules.items()
                if rule.severity == "harmless"
            ],
        ),
        xids=table(
            ("Xid", "Message", "Is", "Remedy"),
            [(", ".join(each), xid.message, weight(xid), f"`{xid.remedy}`") for xid, each in numbers.items()],
        ),
        actions=table(
            ("Action", "The driver asks for", "Remedy"),
            [(f"{action:#x}", wish, f"`{remedy}`") for action, (remedy, wish) in ACTIONS.items()],
        ),
    )
    return f"{NOTICE}\n\n{text}"


def rule_row(name, rule):
    count = f" at {rule.count} in {rule.within}" * (rule.count > 1) + ", else a warning" * rule.warn_early
    expires = rule.remedy != "restart_job" and (
        rule.warn_early or (rule.severity == "warning" and not rule.survives_reboot)
    )
    clears = [
        "a recovery line" * bool(rule.recovery),
        f"passes of `{rule.cleared_by}`" * bool(rule.cleared_by),
        f"{rule.lasts} without a repeat, as a warning" * expires,
        "never a reboot" * rule.survives_reboot,
    ]
    title = f"`{name}`" + f" (code `{rule.code}`)" * (rule.code != name)
    ends = "; ".join(filter(None, clears))
    return title, f"`{rule.subject}`", rule.message, weight(rule) + count, f"`{rule.remedy}`", ends


def weight(meaning):
    word = meaning.severity
    if meaning.remedy == "restart_job":
        word = "a job's error" if meaning.culprit == "job" else f"an event; culprit {meaning.culprit}"
    return ", ".join(
        [
            word,
            *["shared"] * meaning.shared,
            *["or [by its text](#xids-that-go-by-their-text)"] * getattr(meaning, "by_text", False),
        ]
    )


def options_table(kind, fields):
    meanings = {}
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("nodevet"):
            for first, second in itertools.pairwise(ast.parse(inspect.getsource(base)).body[0].body):
                if isinstance(first, ast.AnnAssign) and isinstance(second, ast.Expr):
                    meanings[first.target.id] = " ".join(second.value.value.split())
    rows = [(f"`{f.name}`", "required" if f.required else spell(f.default), meanings[f.name]) for f in fields]
    return table(("Option", "Default", "Meaning"), rows)


def spell(value):
    if value in (None, "", (), msgspec.NODEFAULT):
        return ""
    return f"`{json.dumps(str(value) if isinstance(value, Duration | Size | Amount | Path) else value)}`"


def settings(options):
    return ", ".join(f"`{key} = {spell(value)[1:]}" for key, value in options.items() if spell(value))


def table(heads, rows):
    lines = [heads, ["---"] * len(heads), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
