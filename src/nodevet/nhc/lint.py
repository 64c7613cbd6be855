"""Finds the lines of an nhc.conf that do nothing, or not what they seem to. It runs none of them."""

import difflib
import functools
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from nodevet.errors import BadInput
from nodevet.model import one_line
from nodevet.nhc import builtins, conf, lint_calls, match, outline, site
from nodevet.nhc.call import PATH
from nodevet.nhc.lint_calls import Advice
from nodevet.runtime.text import decode_text

_LATE = ("LOGFILE", "DETACHED_MODE", "DETACHED_MODE_FAIL_NODATA", "INCDIR", "CONFDIR", "CONFFILE", "HELPERDIR")
_FOR_HELPERS = re.compile(r"SLURM_(?:SINFO|SCONTROL|SC_O(?:FF|N)LINE_ARGS)|IGNORE_EMPTY_NOTE")


@dataclass(frozen=True)
class LintProblem:
    line: int
    code: str
    message: str


@dataclass(frozen=True)
class LintSource:
    """An nhc.conf, and the files that NHC reads before it."""

    path: Path
    data: bytes
    text: str
    folder: Path
    scripts: site.Scripts
    stock_functions: frozenset[str]
    sysconfig: Path | None
    preamble: str  # the text of the sysconfig file

    @classmethod
    def read(cls, path: Path, folder: Path | None = None) -> Self:
        try:
            if path.exists() and not path.is_file() and not path.is_dir():
                raise BadInput(f"cannot read {path}: not a regular file")
            text, sysconfig = conf.read(path), site.sysconfig(path.stem)
            preamble = conf.read(sysconfig) if sysconfig else ""
            named, beside = _settings(preamble).get("INCDIR", ""), path.absolute().with_name("scripts")
            usual = folder or (beside if beside.is_dir() else Path("/etc/nhc/scripts"))
            folder = Path(named) if named.startswith("/") else usual  # the sysconfig file overrides all else
            scripts = site.Scripts.in_folder(folder)
            stock = site.defined_in("\n".join(map(conf.read, scripts.stock)))
            return cls(path, path.read_bytes(), text, folder, scripts, stock, sysconfig, preamble)
        except OSError as error:
            raise BadInput(f"cannot read {error.filename or path}: {error.strerror}") from None


def problems(source: LintSource) -> list[LintProblem]:
    """The file's problems on any host, in the order of the lines."""
    linter, found = _LineLinter(source), [LintProblem(*each) for each in _lint_file(source)]
    for line in conf.parse(source.text):
        found += [LintProblem(line.number, code, one_line(text, 400)) for code, text in linter.lint_line(line)]
    return sorted(dict.fromkeys(found), key=lambda problem: problem.line)


def _settings(code: str) -> dict[str, str]:
    calls = [call for line in code.splitlines() for call in outline.commands(line)]
    return {name: value for call in calls for name, value in outline.settings(call).items()}


def _lint_file(source: LintSource) -> Iterator[tuple[int, str, str]]:
    """The problems of encoding and layout, as a line's number, a code and a sentence."""
    data, rows = source.data, source.text.split("\n")
    has_bom = data.decode(errors="replace") != decode_text(data, "replace")
    if has_bom and b"\0" in data:
        yield 1, "bom", "The file is in UTF-16, which NHC cannot read; nodevet can."
    elif has_bom:
        yield 1, "bom", "NHC takes the byte order mark as part of the first line; nodevet drops it."
    if b"\r" in data:
        message = "Lines end in a carriage return, which NHC leaves in the last argument; nodevet drops it."
        yield data.count(b"\n", 0, data.index(b"\r")) + 1, "crlf", message
    if any(line.command for line in conf.parse(rows[-1])):
        yield len(rows), "no-last-newline", "With no newline, NHC drops this line; nodevet runs it."
    head = ""  # the first row of those that backslashes join
    for number, row in enumerate(map(str.strip, rows), 1):
        if head.startswith("#") and "||" in row and not row.startswith("#"):
            message = f"The comment above ends in a backslash, so this is part of it: {one_line(row, 200)}"
            yield number, "swallowed-line", message
        joins = continues(rows[number - 1])
        if not head and not joins and re.fullmatch(r"\|\|.*|[^#|][^|]*\|\|", row):
            yield number, "empty-half", f"A line with an empty half is skipped: {one_line(row, 200)}"
        head = (head or row) if joins else ""


def continues(raw: str) -> bool:
    """Whether it ends in a backslash that joins the next line to it."""
    return (len(raw) - len(raw.rstrip("\\"))) % 2 == 1


class _LineLinter:
    """Lints the lines in order, and remembers what earlier ones have set and defined."""

    def __init__(self, source: LintSource) -> None:
        self.source = source
        self.values = _settings(source.preamble)
        self.own = source.scripts.functions | site.defined_in(source.preamble)
        self.sourced = bool(site.SOURCES.search(f"{source.scripts.text}\n{source.preamble}"))
        self.has_hardware = False
        self.renamed = 0  # the line that set HOSTNAME
        self.seen: dict[tuple[str, str], int] = {}
        self.exported = {*re.findall(r"\w+", " ".join(re.findall(r"\bexport .*", source.text + source.preamble)))}

    def lint_line(self, line: conf.ConfLine) -> Advice:
        if not line.command:
            curly = " Its curly quotes would not quote, either." if re.search("[\u2018-\u201f]", line.target) else ""
            yield "no-target", f"Without `* ||` before it, this line does nothing; nodevet warns of it.{curly}"
            return
        yield from self._lint_target(line.target)
        yield from _lint_characters(line)
        if conf.plain_words(line.command) is None and (error := _find_syntax_error(line.command)):
            yield "shell-syntax", f"Bash cannot read this line, so NHC fails it: {error}."
            return
        self.own |= site.defined_in(line.command)
        self.sourced |= bool(site.SOURCES.search(line.command))
        code = outline.uncommented(line.command)
        early = re.search(r"(?:\$\{?|\$\(\(.*?\b)(HW_(?:SOCKETS|CORES|THREADS|(?:RAM|SWAP)_(?:TOTAL|FREE)))\b", code)
        if early and not (self.has_hardware or early[1] in self.values or "_hw_" in code[: early.start()]):
            yield "too-early", f"In NHC, {early[1]} is 0 until a check_hw_* line has run; nodevet fills it at once."
        for call in outline.commands(line.command):
            self.has_hardware |= call.name.startswith(("check_hw_", "nhc_hw_")) or (
                call.name in self.own and "_hw_" in self.source.scripts.text
            )
            for name, value in outline.settings(call).items():
                yield from self._lint_setting(line, name, value)
            yield from self._lint_call(call)
        if self.values.get("NHC_CHECK_ALL") == "1" and re.fullmatch(r"(?:test|\[\[?|grep|/\S+) [^|;&]*", code):
            yield "ignored-status", "With NHC_CHECK_ALL only `die` fails a line; add `|| die 1 MESSAGE`."
        if conf.sets_up(line.command):
            self.seen.clear()
        elif code.split(" ")[0] in builtins.NAMES:
            first = self.seen.setdefault((line.target, code.strip()), line.number)
            if first != line.number:
                yield "duplicate", f"This repeats line {first}."

    def _lint_target(self, target: str) -> Advice:
        plain = target.removeprefix("!")
        yield from lint_calls.of_pattern(target)
        external = not re.search(r"^[\w*?\[/{]|[\w*?\])]$", plain) and not re.match(r"[@+]\(", plain)
        if match.is_regex(plain) or (external and "NHC_MCHECK_DELIM" in self.values):
            return
        if external:
            yield "bad-target", f"No matcher for {target} is set in the sysconfig file, so it matches no host."
        elif match.is_range(plain):
            pass
        elif re.search(r"\[[^\]]*(?:\d\d-\d|\d-\d\d)", plain) and "{" not in plain:
            yield "bad-target", f"Without braces, the brackets in {target} stand for one character; write {{{plain}}}."
        elif re.search(r"""[\s$,"'{}/=]""", re.sub(r"\[.*?\]", "", plain)) or ("|" in plain and "(" not in plain):
            yield "bad-target", f"The target {target} is taken as one glob, with no expansion, and fits no host's name."
        if self.renamed and re.fullmatch(r"[^.]*[^.*]", plain):
            message = f"Line {self.renamed} does not change what targets see, so {target} misses a name with a domain."
            yield "short-target", message

    def _lint_setting(self, line: conf.ConfLine, name: str, value: str) -> Advice:
        if name == "TIMEOUT":
            effect = "here NHC only caps the -t of commands by it, though nodevet does allow the longer time"
            yield "too-late", f"NHC's watchdog is already running, so set TIMEOUT in the sysconfig file; {effect}."
        elif name in _LATE or name.startswith("NHC_MCHECK_"):
            use = "for targets" if name.startswith("NHC_") else "to matter"
            yield "too-late", f"{name} is set too late {use}; set it in the sysconfig file."
        elif _FOR_HELPERS.fullmatch(name) and name not in self.exported:
            yield "not-exported", f"Without `export`, {name} does not reach NHC's helpers that mark the node."
        elif name in ("DF_FLAGS", "DFI_FLAGS") and outline.UNKNOWN not in value:
            inodes = bool(re.search(r"(?:^| )(?:-[A-Za-z]*i|--inodes)", value))
            if inodes != (name == "DFI_FLAGS"):
                wrong = "has -i, so NHC's checks of space count inodes"
                yield "df-flags", f"{name} {wrong if inodes else 'lacks -i, so the inode checks of NHC measure kB'}."
        self.renamed = line.number if name == "HOSTNAME" else self.renamed
        if name != "NHC_MCHECK_DELIM":  # targets see only the sysconfig file's
            self.values[name] = value

    def _lint_call(self, call: outline.ShellCommand) -> Advice:
        name, folder = call.name, self.source.folder
        if name in self.own:
            return
        if name in builtins.NAMES:
            yield from lint_calls.of_call(call)
            limit = self.values.get("TIMEOUT", "30")
            for seconds in call.values("t") if name.startswith("check_cmd_") else ():
                if re.fullmatch(r"[0-9]{1,9} [0-9]{1,9}", f"{seconds} {limit}") and int(seconds) > int(limit):
                    yield "long-timeout", f"NHC fails at once, as -t {seconds} is above a TIMEOUT of {limit}."
        elif name in self.source.stock_functions:
            return
        elif name.startswith("check_moab_") or name == "check_hw_gm":
            yield "unsupported", f"nodevet has no {name}; it runs only if NHC's own scripts are in {folder}."
        elif re.fullmatch(r"[\w-]{1,80}", name) and not self.sourced:
            close = difflib.get_close_matches(name.lower(), [*builtins.NAMES, *self.own], n=1, cutoff=0.88)
            if (name.startswith("check_") or (close and "_" in name)) and not shutil.which(name, path=PATH):
                hint = f" Did you mean {close[0]}?" if close else ""
                effect = "NHC fails with 127, and nodevet's agent says `unknown`"
                yield "unknown-check", f"{name} is neither built in nor defined in {folder}: {effect}.{hint}"


def _lint_characters(line: conf.ConfLine) -> Advice:
    target, _, command = line.raw.partition("||")
    code = f"{target}||{outline.uncommented(command)}"
    bare = re.sub(outline.QUOTED, "''", code)
    if re.search("[\u2018-\u201f]", bare):
        yield "curly-quotes", "Curly quotes do not quote; write straight ones."
    if re.search("\\s[\u2010-\u2015\u2212]\\w", bare):
        yield "odd-character", "A typographic dash does not start a flag; write a hyphen."
    if "\xa0" in code:
        yield "odd-character", "NHC takes a no-break space as part of a word; nodevet reads it as a blank."
    if eaten := [pair for pair in re.findall(r"\\.", code, re.DOTALL) if pair[1] not in "\\\n"]:
        if re.search(r"\\[ \t]+$", code):
            yield "eaten-backslash", "A blank follows the last backslash, so the next line is not joined to this one."
        else:
            yield "eaten-backslash", f"The backslash of {eaten[0]} is removed, even in quotes; write \\{eaten[0]}."
    if any(re.search(r"  |\t", re.sub(r"\s*\\\n\s*", " ", each)) for each in re.findall(outline.QUOTED, code)):
        yield "eaten-blanks", "A tab or a run of blanks becomes one blank, even in quotes."


@functools.lru_cache(maxsize=1024)
def _find_syntax_error(code: str) -> str | None:
    bash = ["/bin/bash", "--noprofile", "--norc", "-O", "extglob", "-n"]
    try:
        done = subprocess.run(bash, input=code.encode(errors="replace"), env={}, capture_output=True, check=False)
    except OSError as error:
        raise BadInput(f"cannot run /bin/bash to check the syntax: {error.strerror}") from None
    first = done.stderr.decode(errors="replace").partition("\n")[0]
    return re.sub(r"^.*?line \d+: ", "", first) or "a syntax error" if done.returncode else None
