"""Tells from a match's line, and the lines before it, whether the match means what its rule says."""

import re
from typing import NamedTuple

from nodevet.jobs.output.prefixes import looks_like_host, parse_origin
from nodevet.jobs.output.rules import OF_JOB, OF_NODE, OF_SYSTEM, LineKind, OutputRule

FOREIGN_MEMORY = OutputRule(LineKind.UNCLEAR, says="a GPU's memory was full, but not with this process's data")
LOCK_FILE = OutputRule(LineKind.UNCLEAR, says="a lock file failed, which both a library and the file system can cause")

_FRAME = re.compile(r'File "[^"\n]*", line \d+[^\n]*\n\Z')
_CODE = re.compile(
    r"\s*(?:\++ |# )|\s{3,}(?:(?:raise|if|elif|assert|return|except|print)\b|(?!what)[\w.]+(?:\(| = )|[\"'])"
)
_REPORT = re.compile(r"(?i:error|exception|fail|fatal)|NCCL WARN|what\(\)")
_MENTION = re.compile(
    r"(?i)(?:\b(?:no|without|found 0)|(?:^|[:,] )0) (?:\w+ ){0,2}\Z"
    r"|\b(?:if|checking|check for|grep|echo|hint|tip|previous|last (?:run|job)|excluding)\b[^.:]*(?::[^.:]*)?\Z"
    r"|\b(?:prompt|sample|generated|patterns?)\b[^.]{0,12}[:=]"
)
_ALL_CLEAR = re.compile(r"(?i)[\w ]{0,12}[:=] *(?:0|none|no|false)\s*\Z")
_RELAYED = re.compile(r"(?i)\b(?:reported|reports|received from|(?:from|on) (?:peer|remote|rank|node|host|worker))\b")
_HANDLED = re.compile(r"(?i:warn|\bretry|\bignor|\bskipp|\bfalling back|\bcontinuing|non-fatal)|\b(?:INFO|DEBUG)\b")
_RETRIED = re.compile(r"(?i)\b(?:retrying|will retry|skipping|ignoring|falling back|continuing)\b")
_HANDLED_TRACEBACK = re.compile(r"Exception ignored|Logging error|(?i:\b(?:retrying|skipping|ignoring|ignored)\b)")
# torchrun repeats a worker's traceback, indented, under the name of its host.
_IN_BLOCK = re.compile(
    r"  host +: ([\w.-]+)\s+rank .*\s+exitcode .*\s+error_file.*\s+traceback .*\n(?:  .*\n|\r?\n)*\Z"
)
_LOCK = re.compile(r"filelock|\bflock\b|\.lock\b")
_SIZE = r"(\d{1,9}(?:\.\d{1,9})?) (GiB|MiB|KiB|bytes)"
_UNITS = {"GiB": 2**30, "MiB": 2**20, "KiB": 2**10, "bytes": 1}


class MatchedLine(NamedTuple):
    text: str
    start: int  # of the message, after its prefixes
    match: re.Match[str]
    earlier: str  # the lines before it

    @property
    def lead(self) -> str:
        return self.text[self.start : self.match.start()]

    @property
    def relayed(self) -> bool:
        """Whether the process tells of another one's error."""
        return bool(_RELAYED.search(self.lead))

    @property
    def words(self) -> tuple[str, ...]:
        """The words before the message that may name its host, as in a logger's own format."""
        words = (
            ()
            if re.search(r"peer|tasks? \d|CANCELLED|NCCL INFO|exited", self.lead)
            else re.findall(r"[\w.-]+", self.lead[-200:])
        )
        return tuple(filter(looks_like_host, words))

    @property
    def block_host(self) -> str:
        """The host of the torchrun block that this line is a part of, if any."""
        block = self.text.startswith("  ") and _IN_BLOCK.match(self.earlier, max(0, self.earlier.rfind("  host ")))
        return block[1] if block else ""

    @property
    def chained(self) -> bool:
        """Whether this exception was raised while another was handled."""
        return "above exception" in self._traceback_heading()

    def confirm(self, rule: OutputRule) -> OutputRule | None:
        """The rule that holds for this line, if any."""
        if self._is_source_code() or (rule.kind in OF_SYSTEM and self._is_mention()):
            return None
        if rule.kind in OF_JOB and rule.survivable and self._was_handled():
            return None
        if rule.kind not in OF_NODE and rule.kind is not LineKind.JOB and _RETRIED.search(self.text):
            return None
        if rule.kind is LineKind.STORAGE and _LOCK.search(self.earlier[-400:] + self.text):
            return LOCK_FILE
        if rule.kind is LineKind.MEMORY and _others_hold_the_memory(self.text):
            return FOREIGN_MEMORY
        return rule

    def _is_source_code(self) -> bool:
        message = self.text[self.start :]
        return bool(_CODE.match(message) or (message.startswith("    ") and _FRAME.search(self.earlier[-400:])))

    def _is_mention(self) -> bool:
        lead = self.lead[-200:]
        if _ALL_CLEAR.match(self.text, self.match.end()):
            return True
        quoted = lead.count('"') % 2 or re.search(r"(?<!\w)'\w[^']*\Z|(?<!\w)'\Z", lead)
        unquoted = re.split(r"[\"']", lead)[0]
        if quoted and (re.search(r"\braise |(?<!Error)[\[(=] *\Z", unquoted) or not _REPORT.search(unquoted)):
            return True
        return bool(_MENTION.search(lead)) and not re.search(r"Error: |NCCL WARN", lead)

    def _was_handled(self) -> bool:
        return bool(_HANDLED.search(self.lead) or _HANDLED_TRACEBACK.search(self._traceback_heading()))

    def _traceback_heading(self) -> str:
        """This process's last line with any words before the traceback that this line ends."""
        before, found, frames = self.earlier.rpartition("Traceback (most recent call last)")
        if not found or re.search(r"(?:Error|Exception): ", frames):
            return ""
        lines = (line for line in before.split("\n")[-2:-5:-1] if re.search("[a-z] [A-Za-z]", line))
        return next((line for line in lines if not self._is_of_another_process(line)), "")

    def _is_of_another_process(self, line: str) -> bool:
        own, other = (parse_origin(text, len(text))[0] for text in (self.text, line))
        if looks_like_host(own.word) and looks_like_host(other.word) and own.word != other.word:
            return True
        labels = zip(own._replace(word=""), other, strict=True)
        return any(first != second and not {first, second} & {None, ""} for first, second in labels)


def _others_hold_the_memory(text: str) -> bool:
    """Whether PyTorch's figures show that most of the GPU's memory was neither free nor this process's."""

    def size(*patterns: str) -> float | None:
        found = [match for pattern in patterns if (match := re.search(pattern.format(_SIZE), text))]
        return max((float(match[1]) * _UNITS[match[2]] for match in found), default=None)

    total = size("total capaci?ty of {}", "{} total capacity")
    own = size("this process has {}", "{} is allocated by PyTorch", "{} already allocated", "{} reserved in total")
    free, wanted = size("{} (?:is )?free") or 0, size("Tried to allocate {}") or 0
    return total is not None and own is not None and wanted + own < total and own + free < total / 2
