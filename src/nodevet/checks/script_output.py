"""Reads the findings that a script prints as JSON."""

import contextlib
import json
import math
import re

import msgspec

from nodevet.host import Unreadable
from nodevet.host.commands import MAX_OUTPUT
from nodevet.model import Better, Device, Finding, Measurement, Outcome, Remedy, Subject

CODES = {Outcome.WARN: "script-warning", Outcome.FAIL: "script-failed"}
MAX_BROKEN = 20  # pieces of JSON that may fail to parse before the rest is given up
_JSON_LINE = re.compile(r"^[ \t]*(\{|\[\s*(\{|$))", re.MULTILINE)
_OUTCOME = re.compile(r'"outcome"|(?i:"outcome"\s*:)')  # "Outcome" alone may head a column of CSV
_OBJECT = re.compile(r"(?:^|[\[,])[ \t]*(\{)", re.MULTILINE)
# Go capitalises keys, and jq and Python write null for what is not set.
_JSON = json.JSONDecoder(object_pairs_hook=lambda pairs: {k.lower(): value for k, value in pairs if value is not None})


class ScriptFinding(msgspec.Struct):
    """A finding as a script prints it."""

    outcome: Outcome
    subject: str = Subject.NODE
    code: str = ""
    message: str = ""
    remedy: Remedy | None = None
    evidence: str = ""
    device: Device | None = None
    measurements: tuple[Measurement, ...] = ()

    def finding(self) -> Finding:
        remedy = self.remedy or (Remedy.INVESTIGATE if self.outcome is Outcome.FAIL else Remedy.NONE)
        code = self.code or CODES.get(self.outcome, "")
        subject = Subject.parse(self.subject) or Subject.NODE
        finding = Finding(subject, self.outcome, code, self.message or code, remedy, self.evidence, device=self.device)
        return msgspec.structs.replace(finding, measurements=self.measurements)


def parse(stdout: str) -> list[Finding]:
    """Reads the findings from a script's output. JSON with no `outcome` is just text.

    They may be one object, an array, `{"findings": [...]}`, or an object a line. The text of the `Unreadable` that this
    raises is public, so it quotes nothing.
    """
    text = stdout.strip()
    if not _OUTCOME.search(text):
        return []
    if len(stdout.encode()) >= MAX_OUTPUT:
        raise Unreadable("they are longer than 64 KiB")
    try:
        try:
            values = [_JSON.decode(text)]
        except ValueError:
            lines = [line for line in text.splitlines() if line.lstrip().startswith(("{", "["))]
            values = [_JSON.decode(line) for line in lines if _OUTCOME.search(line)] or [_JSON.decode(text)]
        return _findings(values)
    except msgspec.ValidationError as error:
        key = re.search(rf"at `\$\.({'|'.join(ScriptFinding.__struct_fields__)})\b[\w.\[\]]*`$", str(error))
        raise Unreadable(f"`{key[1]}` is not valid" if key else "each must be an object with `outcome`") from None
    except (ValueError, RecursionError):
        raise Unreadable("they are not valid JSON") from None


def bad_findings(stdout: str) -> list[Finding]:
    """The failures and warnings that stand whole in output that was cut short or is partly wrong."""
    found: list[Finding] = []
    position = broken = 0
    while broken < MAX_BROKEN and (start := _OBJECT.search(stdout, position)):
        try:
            value, position = _JSON.raw_decode(stdout, start.start(1))
        except (ValueError, RecursionError):
            position, broken = start.end(), broken + 1
            continue
        for item in value["findings"] if isinstance(value.get("findings"), list) else [value]:
            with contextlib.suppress(msgspec.ValidationError, ValueError, RecursionError):
                found += _findings([item | {"measurements": []} if isinstance(item, dict) else item])
    return [finding for finding in found if finding.outcome in CODES]


def before_json(stdout: str) -> str:
    """The lines before the findings begin."""
    start = _JSON_LINE.search(stdout) if _OUTCOME.search(stdout) else None
    return stdout[: start.start()] if start else stdout


def _findings(values: list[object]) -> list[Finding]:
    lists = [value.get("findings", [value]) if isinstance(value, dict) else value for value in values]
    items = [item for items in msgspec.convert(lists, list[list[dict[str, object]]]) for item in items]
    for item in items:
        item.update({key: str(item[key]).strip().lower() for key in ("outcome", "remedy") if item.get(key)})
        item["measurements"] = _measurements(item.get("measurements") or [])
    findings = [msgspec.convert(item, ScriptFinding, strict=False).finding() for item in items]
    measured = {(finding.subject, each) for finding in findings for each in finding.measurements}
    if len({(subject, each.name) for subject, each in measured}) < len(measured):  # the last would hide the others
        raise Unreadable("two measurements have the same subject and name")
    return findings


def _measurements(value: object) -> list[Measurement]:
    try:
        items = msgspec.convert(value, list[dict[str, object]])
        tidied = [item | {"better": str(item.get("better") or "").strip().lower() or None} for item in items]
        found = msgspec.convert(tidied, list[Measurement], strict=False)  # a shell's `jq --arg` makes a number a string
    except msgspec.ValidationError:
        raise Unreadable(
            "each of `measurements` needs a `name`, a number as `value`, and `better` as higher or lower"
        ) from None
    for each in found:
        if not (each.name.strip() and math.isfinite(each.value)):
            raise Unreadable("a measurement has no name, or a value that is not finite")
        if not 0 <= (each.tolerance or 0) < (1 if each.better is Better.HIGHER else math.inf):
            raise Unreadable("a measurement's `tolerance` must be a share, such as 0.15 for 15%")
    return found
