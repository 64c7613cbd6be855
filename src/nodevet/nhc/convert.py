"""Turns an nhc.conf into a configuration that passes and fails the same machines."""

import json
import re
import textwrap
from collections.abc import Iterator, Mapping

from nodevet.config.files import MAX_BYTES
from nodevet.errors import BadInput
from nodevet.model import one_line
from nodevet.nhc import builtins, conf, lint, natives, outline, site

MAX_TABLES = 900  # a node may have 1,000 checks
_HARMLESS = {"session-mount", "range-width", "duplicate", "crlf", "bom", "no-last-newline"}
_OPAQUE = {"source", ".", "eval", "alias", "exit", "return"}  # after these, a name may not mean what it seems to
_HEAD = """\
# Save this as /etc/nodevet/nodevet.toml; `nodevet doctor` checks it. The old file's comments are not copied.
# Unlike NHC, nodevet runs every check even if one fails, tries a failing one twice, clears its fault after three
# passes, and waits for `boot_grace` after a boot. It drains nodes only with a table such as [slurm].

[agent]
default_checks = false   # NHC had none of them; remove this line to gain them
# mode = "observe"       # record and show faults, but let all work start"""


def convert(source: lint.LintSource, *, short_names: bool = True, agent: Mapping[str, object] = {}) -> str:
    """The configuration's text. `hosts` can replace a target only with `short_names`: host names with no domain."""
    notes: dict[int, list[lint.LintProblem]] = {}
    for problem in lint.problems(source):
        notes.setdefault(problem.line, []).append(problem)
    flawed = {number for number, found in notes.items() if any(each.code not in _HARMLESS for each in found)}
    lines = conf.parse(source.text)
    chosen = _native_checks(source, lines, flawed, short_names)

    def remarks(number: int) -> list[str]:
        return [f"Line {number}, {each.code}: {each.message}" for each in notes.pop(number, [])]

    out = [*_comment(f"Converted from {source.path.absolute()}."), _HEAD, *_pairs(agent)]
    kept, skipped, names, said = list[str](), list[str](), {"nhc"}, set[str]()

    def once(*texts: str) -> list[str]:
        fresh = [text for text in texts if text and text not in said]
        said.update(fresh)
        return fresh

    for line in lines:
        if not line.command:
            skipped += [f"Line {line.number}: {line.target}", *remarks(line.number)]
        elif line.number in chosen:
            for native in chosen[line.number]:
                origin = f"Line {line.number}: {line.target} || {line.command}"
                out += ["", *_comment(origin, *remarks(line.number), *once(*native.remarks))]
                out += [f"[checks.{_unique_name(native.name, names)}]", *_pairs(native.options)]
        else:
            calls = outline.commands(line.command)
            hints = once(*(natives.NEAREST.get(call.name, "") for call in calls))
            if any(call.acts for call in calls):
                hints.append("This line's action is off until `actions = true` turns it on.")
            if any(outline.settings(call).get("MARK_OFFLINE") == "0" for call in calls):
                hints.append('The agent does not read MARK_OFFLINE; `mode = "observe"` is its counterpart.')
            kept += [f"    {row}" for row in _comment(*remarks(line.number), *hints)]
            kept.append(f"    {_toml_value(_raw_line(source, line))},")
    if kept:
        files = {"scripts": str(source.folder), **({"sysconfig": str(source.sysconfig)} if source.sysconfig else {})}
        out += ["", "# What no other kind does in the same way. Each line is a check of its own.", "[checks.nhc]"]
        out += [*_pairs({"kind": "nhc", **files}), "# actions = true   # lets lines start, stop, kill and mount"]
        out += ["lines = [", *kept, "]"]
    elif not chosen:
        out += ["", "# The file has no check, so with this configuration every node is healthy."]
    if skipped := [*skipped, *(text for number in [*notes] for text in remarks(number))]:
        out += ["", *_comment("What NHC skips is left out. These are the other remarks on the file:", *skipped)]
    text = "\n".join([*out, ""])
    if len(text.encode()) > MAX_BYTES:
        raise BadInput(f"{source.path}: the result would be larger than a configuration's limit of 1 MiB")
    return text


def _native_checks(
    source: lint.LintSource, lines: list[conf.ConfLine], flawed: set[int], short_names: bool
) -> dict[int, list[natives.NativeCheck]]:
    """The tables that replace a line, by its number."""
    around = f"{source.preamble}\n{source.scripts.text}"
    everything = "\n".join([around, *(line.command for line in lines)])
    own = site.defined_in(everything)
    if "die" in own or site.SOURCES.search(around) or "NODEVET_" in everything:  # any built-in may act otherwise
        return {}
    plain: list[tuple[conf.ConfLine, outline.ShellCommand]] = []
    for line in lines:
        calls = outline.commands(line.command)
        if any(call.name in _OPAQUE for call in calls):
            break
        sound = conf.plain_words(line.command) and line.number not in flawed
        if sound and calls and calls[0].name in builtins.NAMES.keys() - own:
            plain.append((line, calls[0]))
    writable: dict[str, set[str]] = {"*": set()}
    # With another df, or other flags for it, only the built-in knows what is measured.
    if not re.search(r"\bDFI?_(?:CMD|FLAGS)=", everything):
        for line, call in plain:
            if call.name == "check_fs_mount_rw" and not call.has("0"):
                writable.setdefault(line.target, set()).update(call.folders)
    chosen, count = {}, 0
    for line, call in plain:
        hosts = natives.host_list(line.target)
        if hosts is None or (hosts and not short_names):
            continue
        tables = natives.translate(call, writable["*"] | writable.get(line.target, set()))
        if tables and (count := count + len(tables)) <= MAX_TABLES:
            chosen[line.number] = [each.limited_to(hosts) for each in tables] if hosts else tables
    return chosen


def _raw_line(source: lint.LintSource, line: conf.ConfLine) -> str:
    if re.search("[\ud800-\udfff]", line.target + outline.uncommented(line.command)):
        raise BadInput(f"{source.path}: line {line.number} is not UTF-8, as TOML must be; save the file as UTF-8")
    raw = re.sub("[\ud800-\udfff]", "?", line.raw).lstrip()
    return raw + "\n" * lint.continues(raw)  # else it would join the next line that is kept


def _unique_name(wanted: str, taken: set[str]) -> str:
    name = stem = re.sub(r"[^A-Za-z0-9_]+", "-", wanted).strip("-")[:58]
    count = 1
    while name in taken:
        name = f"{stem}-{(count := count + 1)}"
    taken.add(name)
    return name


def _comment(*texts: str) -> Iterator[str]:
    for text in texts:
        yield from textwrap.wrap(
            one_line(text, 2000), 114, initial_indent="# ", subsequent_indent="#   ", break_on_hyphens=False
        )


def _pairs(options: Mapping[str, object]) -> list[str]:
    return [f"{key} = {_toml_value(value)}" for key, value in options.items()]


def _toml_value(value: object) -> str:
    """A value in TOML, which writes it as JSON does. What a terminal would not show is escaped."""
    if isinstance(value, str) and value.isprintable() and "'" not in value and re.search(r'["\\]', value):
        return f"'{value}'"
    text = json.dumps(value, ensure_ascii=False)
    if re.search("[\ud800-\udfff]", text):
        raise BadInput(f"{value!r} is not UTF-8, as TOML must be")
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in text)
