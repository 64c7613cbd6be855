"""Finds the few lines of a job's output that matter, and sorts them into the job's runs."""

import re
from collections.abc import Collection
from functools import cache
from itertools import islice

from nodevet.checks.kernel.patterns import Regex
from nodevet.jobs.output.context import MatchedLine
from nodevet.jobs.output.evidence import Clue, RunEvidence
from nodevet.jobs.output.layout import Layout, hosts_in, numbers_in
from nodevet.jobs.output.layout_lines import EARLY_LAYOUT_LINES, LAYOUT_LINES, SRUN_EXIT
from nodevet.jobs.output.prefixes import Origin, parse_origin
from nodevet.jobs.output.reading import MAX_LINE
from nodevet.jobs.output.repeats import RepeatedLines
from nodevet.jobs.output.rules import OF_SYSTEM, LineKind, OutputRule, any_of, load_rules, which_of

MAX_EARLY_LINES = 2000
MAX_MESSAGES = 32  # that are read in one line
MAX_STEP_LINES = 16  # that are read between two matches
LOOK_BACK = 4096  # bytes before a line in which its traceback may start

_STEP = [
    r"(?i:\b(?:(?:global_)?steps?|iter|iteration|epoch|batch|update)[ :=\[]+\d|loss['\"]?[ :=]+\d)",
    r"\d/\d+ \[\d+:\d\d",  # tqdm
]
_NO_STEP = re.compile(rb"(?i)load|fetch|shard|\bmap\b|token[iz]|generating|resolving|slurm|srun|File \"")
_NUMBER = re.compile(rb"\d+")
_LINE_END = re.compile(rb"[\r\n]")
_MOUNT = re.compile(r"(?:: |['\"`])(/[\w.-]+)")
_SRUN_EXIT = re.compile(SRUN_EXIT, re.ASCII)
_READERS = [(re.compile(pattern, re.ASCII), read) for pattern, read in (LAYOUT_LINES | EARLY_LAYOUT_LINES).items()]


@cache
def _search(*, early: bool) -> Regex:
    rules = (pattern for rule in load_rules() for pattern in rule.match)
    return any_of([*rules, *LAYOUT_LINES, *(EARLY_LAYOUT_LINES if early else ())])


class OutputScanner:
    """Searches whole blocks with RE2, so that Python sees only the lines that match.

    In a storm nearly every line matches. So repeated lines are hidden from the search, until the job makes progress
    again.
    """

    def __init__(self, allocation: Collection[str]) -> None:
        self.run = RunEvidence(allocation)
        self.earlier_run: RunEvidence | None = None  # the latest that has clues
        self._allocation = allocation
        self._rules = load_rules()
        self._which = which_of([*(rule.match for rule in self._rules), *([each.pattern] for each, _ in _READERS)])
        self._step = any_of(_STEP)
        self._last_step: list[bytes] = []
        self._early_lines = 0
        self._repeats = RepeatedLines()
        self._number = 1
        self._before = b""  # the end of the last block

    def feed(self, block: bytes) -> None:
        repeats = self._repeats
        visible = repeats.hide(block)
        at = counted = 0
        while True:
            if self._repeats is not repeats:  # the job went on, so the hidden lines count again
                repeats, visible = self._repeats, block
            match = _search(early=self._early_lines < MAX_EARLY_LINES).search(visible, at)
            found = match.start() if match else len(block)
            floor = max(at, found - MAX_LINE)
            start = max(floor, block.rfind(b"\n", floor, found) + 1, block.rfind(b"\r", floor, found) + 1)
            at = self._count_steps(visible, at, start if match else found, to_first=visible is not block)
            if self._repeats is not repeats and visible is not block:
                continue
            if not match:
                break
            line_end = _LINE_END.search(block, found, found + MAX_LINE)
            at = line_end.end() if line_end else found + MAX_LINE
            self._number += block.count(b"\n", counted, start)
            counted = start
            self._read_line(block, start, at)
        self._number += block.count(b"\n", counted)
        self._before = (self._before + block[-LOOK_BACK:])[-LOOK_BACK:]

    def _count_steps(self, block: bytes, start: int, end: int, *, to_first: bool) -> int:
        """Counts new steps, or only the first one, and gives the position that it has reached."""
        if not self.run.in_doubt or start >= end:
            return start
        for _ in range(MAX_STEP_LINES):
            if not (match := self._step.search(block, start, end)):
                break
            found = match.start()
            line_end = _LINE_END.search(block, found, end)
            first = max(start, block.rfind(b"\n", start, found), found - 200)
            start = line_end.end() if line_end else end
            # Many ranks may print the same step.
            step = [number[0] for number in islice(_NUMBER.finditer(block, found, start), 2)]
            if step != self._last_step and not _NO_STEP.search(block, first, found):
                self._last_step = step
                self.run.steps += 1
                self._repeats = RepeatedLines()
                if not self.run.in_doubt and self.run.exited:
                    self._begin_run()
                    break
                if to_first or not self.run.in_doubt:
                    break
        return start

    def _begin_run(self) -> None:
        self.earlier_run = self.run or self.earlier_run
        self.run = RunEvidence(self._allocation)
        self._repeats = RepeatedLines()

    def _read_line(self, block: bytes, start: int, end: int) -> None:
        raw = block[start:end]
        if not (matched := sorted(self._which.Match(raw) or ())):
            return
        text = raw.decode(errors="replace")
        if block[start - 1 : start] == b"\r":  # a progress bar has overwritten the line's label
            text = _label(block, start, text) + text
        readers = [_READERS[index - len(self._rules)] for index in matched if index >= len(self._rules)]
        if matched[-1] >= len(self._rules) + len(LAYOUT_LINES):
            self._early_lines += 1
        if ended := "task" in text and _SRUN_EXIT.search(text):
            self._end_tasks(numbers_in(ended["tasks"]))
        if matched[0] < len(self._rules):
            rule = self._rules[matched[0]]
            earlier = self._before + block[:start] if start < LOOK_BACK else block[start - LOOK_BACK : start]
            before = earlier.decode(errors="replace")
            messages = _messages(rule, text)
            clues = [self._apply(rule, message, before, ended["hosts"] if ended else "") for message in messages]
            # Lines of one shape may differ in their host, which matters if they place a rank.
            if len(clues) == 1 and not any(pattern.groups for pattern, _ in readers):
                self._note_repeat(rule, clues[0], raw.removesuffix(b"\n"), text)
        for pattern, read in readers:
            if match := pattern.search(text):
                origin, _ = parse_origin(text, match.start())
                self.run.layout.observe(origin)
                if read:
                    read(self.run.layout, match, origin)
                if read is Layout.read_block_rank and not self.run.layout.in_block:
                    self._note_report(block, start, raw.removesuffix(b"\n"))

    def _note_repeat(self, rule: OutputRule, clue: Clue | None, line: bytes, text: str) -> None:
        if rule.kind not in OF_SYSTEM:
            self._repeats.count(rule, line)
        elif clue and clue.rule is rule:
            if self.run.is_full(rule):
                self._repeats.mute(line)
            elif not text.startswith("  ") and (match := rule.search(text)):  # or else earlier lines give its host
                # One more character tells /scratch1 from /scratch12.
                end = max(match.end(), text.find(clue.mount, match.end()) + len(clue.mount)) + 1
                self._repeats.note_printer(line, text[match.start() : end].removesuffix("\n").encode())

    def _note_report(self, block: bytes, start: int, rank_line: bytes) -> None:
        host_line = block[max(0, start - MAX_LINE) : start].removesuffix(b"\n").rpartition(b"\n")[2]
        if b"  host " in host_line and all(len(self._which.Match(line) or ()) == 1 for line in (host_line, rank_line)):
            self._repeats.note_report(host_line, rank_line)

    def _end_tasks(self, tasks: list[int]) -> None:
        if clues := self.run.end_tasks(tasks, self._number):
            self._begin_run()
            for clue in clues:
                self.run.layout.observe(clue.origin)
                self.run.add(clue)
            self.run.end_tasks(tasks, self._number)

    def _apply(self, rule: OutputRule, match: re.Match[str], earlier: str, ended_on: str) -> Clue | None:
        if rule.kind in (LineKind.START, LineKind.RESTART):
            # A slow host may start after a fast one has failed, so only the end of the whole step counts.
            if self.run.cancelled or (rule.kind is LineKind.RESTART and self.run.exited):
                self._begin_run()
            return None
        text = match.string
        origin, start = parse_origin(text, match.start())
        self.run.layout.observe(origin)
        line = MatchedLine(text, start, match, earlier)
        if rule.kind is LineKind.RECOVERY:
            self.run.recover(origin)
        elif confirmed := line.confirm(rule):
            groups = match.groupdict()
            if rule.kind in OF_SYSTEM and (host := line.block_host):
                origin = origin._replace(host=host)
            clue = Clue(confirmed, origin, text[max(0, match.start() - 300) :][:800], self._number)
            clue.named = hosts_in(groups.get("named") or ("" if rule.kind in OF_SYSTEM else ended_on))
            clue.peer = groups.get("peer") or ""
            if rule.kind in OF_SYSTEM:
                clue.relayed = line.relayed
                clue.words = line.words
            clue.chained = rule.kind is LineKind.EXCEPTION and line.chained
            clue.uncaught = f"[rank{origin.rank}]: " in text  # PyTorch marks only those so
            if rule.kind is LineKind.STORAGE and (mount := _MOUNT.search(text, start)):
                clue.mount = mount[1]
            self.run.add(clue)
            return clue
        return None


def _messages(rule: OutputRule, text: str) -> list[re.Match[str]]:
    """The rule's match in a line. If several processes have spliced a fault into the line, one match for each."""
    if rule.kind not in OF_SYSTEM:
        return [match] if (match := rule.search(text)) else []
    matches = list(islice(rule.find_all(text), MAX_MESSAGES))
    if len(matches) < 2:
        return matches
    by_printer: dict[object, re.Match[str]] = {}
    for match in matches:
        by_printer.setdefault((parse_origin(text, match.start())[0], match.groupdict().get("named")), match)
    return list(by_printer.values())


def _label(block: bytes, start: int, text: str) -> str:
    """The label that srun or pdsh gave to the whole line that this text is a part of, unless it has its own."""
    head = block.rfind(b"\n", max(0, start - MAX_LINE), start) + 1
    own, _ = parse_origin(text, len(text))
    if (not head and start > MAX_LINE) or own.task is not None or own.word:
        return ""
    first = block[head : min(start, head + 100)].decode(errors="replace")
    origin: Origin = parse_origin(first, len(first))[0]
    return (f"{origin.word}: " if origin.word else "") + ("" if origin.task is None else f"{origin.task}: ")
