"""Runs commands in order, as one shell would. That shell is started only when a command needs it."""

import asyncio
import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial

from nodevet.errors import BadInput
from nodevet.host import Host, Hung, Unreadable
from nodevet.model import Subject
from nodevet.nhc import builtins, conf, site
from nodevet.nhc.call import PATH, BuiltinCall, Failure, Message, Variables, from_builtin
from nodevet.nhc.shell import Shell

# What a built-in reads from the shell, and the built-ins that also pass its environment on.
_SETTINGS = re.compile(
    r"MAX_SYS_UID|NHC_AUTH_USERS|NHC_RM\b|RM_DAEMON_MATCH|MCELOG|NVIDIA_\w*HEALTHMON|NODEVET_|SLURM_SQUEUE|\bDFI?_"
)
_ENV = re.compile(r"export|PATH=|TIMEOUT=")
_SHELL_BUILTINS = {"command", "type", "cd", "hash", "ulimit", "source", "eval"}
_ARRAYS = {"nhc_ps_gather_data": r"\bPS_[A-Z]", "nhc_fs_mounts_gather_data": r"\bFS_(DEV|MNTPT|TYPE|OPTS)\b"}
_SYNTAX_ERROR = "Syntax error; `nodevet nhc --lint` says more"
_RUN_PROGRAMS = ("check_cmd_", "check_nv", "check_hw_mcelog", "check_dmi_", "check_net_")


class LineResult:
    """How one line ended."""

    def __init__(self) -> None:
        self.status = 0
        self.failures: list[Failure] = []
        self.warnings: list[Message] = []
        self.unknowns: list[Message] = []  # why something could not be told
        self.subject = Subject.NODE
        self.exited = False  # the line ended the shell
        self.timed_out = False  # `nhc_cmd_with_timeout` ended a command, so that signal was no accident
        self.returned = 0  # the wrong status that `check_cmd_status` got from a function


def initial_variables(hostname: str, inherited: Mapping[str, str] | None = None) -> Variables:
    variables = Variables(inherited or os.environ)
    names = {"HOSTNAME": hostname, "HOSTNAME_S": hostname.partition(".")[0], "NAME": "nhc"}
    variables.set({"PATH": PATH, **names}, export=True)
    return variables


@lru_cache(maxsize=16)  # in the agent, each line asks again at each round
def _loading_code(scripts: site.Scripts) -> tuple[str, ...]:
    """The commands that define the built-ins and read the scripts."""
    code = [f"_nv_define {' '.join(builtins.NAMES)}", "nhc_hw_gather_data"]
    for file in sorted((*scripts.stock, *scripts.own)):
        code.append(scripts.loader(file))
        if file in scripts.stock:
            ours = [name for name in builtins.NAMES if name.startswith(site.stock_prefixes(file))]
            code.append(f"_nv_define {' '.join(ours)}{'; nhc_hw_gather_data' * ('nhc_hw_gather_data' in ours)}")
    return tuple(code)


class NhcSession:
    """The state that lines share: variables, functions and the shell."""

    def __init__(self, host: Host, variables: Variables, *, acts: bool, output: Callable[[str], None]) -> None:
        self.host = host
        self.variables = variables
        self.output = output
        self.syslog: Callable[[str], None] = lambda text: None
        self._acts = acts
        self._shell: Shell | None = None
        self._deferred: list[tuple[str, bool]] = []  # code for a shell that may never start; and if it is a replay
        self._site_code = ""  # the text of the site's scripts and lines so far
        self._functions: frozenset[str] = frozenset()
        self._ungathered: dict[str, str] = {}
        self._builtin_failure: Failure | None = None  # a built-in's, on its way through the shell's `die`
        self._saw_processes = False  # the shell was given users' command lines

    def load(self, scripts: site.Scripts) -> None:
        """Defers reading the scripts, in the order of their names, as in NHC."""
        self._deferred += [(each, False) for each in _loading_code(scripts)]
        self._ungathered = dict(_ARRAYS)
        self._site_code += f"\n{scripts.text}"
        self._functions |= scripts.functions

    def defer(self, *commands: str) -> None:
        """Takes commands that only set things up, and puts them off for as long as they can't matter."""
        for command in commands:
            if not self._shell and (plain := conf.assignments(command)):
                self.variables.set(*plain)
            else:
                self._site_code += f"\n{command}"
                self._functions |= site.defined_in(command)
            self._deferred.append((command, True))

    async def run_deferred(self) -> None:
        """Runs what was deferred, so that `variables` is up to date."""
        if self._site_code.strip():
            await self._evaluate(":", LineResult())

    async def run(self, command: str) -> LineResult:
        """Runs one line. Raises `TimeoutError` at the host's deadline."""
        result, words = LineResult(), conf.plain_words(command)
        if conf.assignments(command) and not self._shell:
            self.defer(command)
        elif words and words[0] in builtins.NAMES and not self._needs_shell(words):
            if failure := await self._call_builtin(words, result):
                result.failures.append(failure)
        else:
            self._functions |= site.defined_in(command)
            self._site_code += f"\n{command}"
            await self._evaluate(command, result)
        return result

    async def finish(self) -> None:
        """Lets the shell end by itself, so that its EXIT trap runs."""
        if self._shell and self._shell.child.stdin and "trap" in self._site_code:
            self._shell.child.stdin.close()
            await asyncio.wait([self._shell.child.status], timeout=1)

    def close(self, subject: str = "nhc") -> None:
        if self._shell:
            self.host.locks.abandon(subject, self._shell.child)
            self._shell = None

    def _needs_shell(self, words: Sequence[str]) -> bool:
        name = words[0]
        if name in self._functions or "die" in self._functions or site.SOURCES.search(self._site_code):
            return True
        if name == "check_cmd_status" and not (self._functions | _SHELL_BUILTINS).isdisjoint(words):
            return True
        if self._shell and not self._deferred:
            return False
        code = self._site_code
        return bool(_SETTINGS.search(code) or (name.startswith(_RUN_PROGRAMS) and _ENV.search(code)))

    async def _evaluate(self, command: str, result: LineResult) -> None:
        async with asyncio.timeout_at(self.host.deadline):
            self._shell = shell = self._shell or Shell(self.variables, self.output)
            # In NHC, any earlier built-in of their kind would have filled these.
            for gather in [name for name, arrays in self._ungathered.items() if re.search(arrays, self._site_code)]:
                self._deferred.append((gather, True))
                del self._ungathered[gather]
            deferred = self._deferred
            self._deferred = []
            for code, replaying in deferred:  # what an earlier line says was said when it ran as a line of its own
                handle = partial(self._handle_message, LineResult() if replaying else result, replaying)
                if await shell.evaluate(code, handle) is None:
                    break
            else:
                self.variables.set({"CHECK": command})
                if (status := await shell.evaluate(command, partial(self._handle_message, result, False))) is not None:
                    result.status = status
                    if not status and not self.variables.is_on("NHC_CHECK_ALL"):  # a `die` ended only its subshell
                        result.unknowns += [
                            Message(f"a subshell died:  {each.message}", f"a subshell died:  {each.message.public}")
                            for each in result.failures
                        ]
                        result.failures = []
                    return
            result.exited = True
            result.status = await asyncio.shield(shell.child.status)
            self._shell = None
            shell.child.close()

    async def _handle_message(self, result: LineResult, replaying: bool, message: list[str]) -> str | None:
        """Handles a message from prelude.bash. Returns the code for the shell to run, if it waits for some."""
        match message:
            case ["syslog", text]:
                self.syslog(text)
            case ["timed-out"]:
                result.timed_out = True
            case ["returned", status]:  # by the function of a `check_cmd_status` that is about to die
                result.returned = int(status)
            case ["die", check_all, status, text]:
                number = int(status) % 256 if status.isdecimal() else 1
                text = (text if status.isdecimal() else f"{status} {text}").strip()
                result.failures.append(self._failure_from_die(text or f"a check died with status {number}", number))
                return "return 0" if check_all != "0" or replaying else f"exit {number}"
            case ["call", *words]:
                self._builtin_failure = failure = await self._call_builtin(words, result)
                if failure:
                    return f"die {failure.status} {shlex.quote(failure.message)}; return 1"
                return f"return {result.status}"
        return None

    def _failure_from_die(self, text: str, status: int) -> Failure:
        """The failure for a `die`. A site's message is public, unless it may quote a built-in or a user's process."""
        ours, name = self._builtin_failure, text.partition(":")[0]
        if ours and ours.message == text:
            return ours
        if ours and ours.message in text:  # the site's own `die` has added to it
            return Failure(Message(text, ours.message.public), status, inconclusive=ours.inconclusive)
        if name in builtins.NAMES:  # the site's own version of one
            return Failure(Message(text, from_builtin(name, text[len(name) + 1 :].strip(), "failed").public), status)
        if self._saw_processes:
            return Failure(Message(text, "a check of the node's processes failed"), status)
        return Failure(Message(text), status)

    async def _call_builtin(self, words: Sequence[str], result: LineResult) -> Failure | None:
        self._saw_processes |= words[0] == "nhc_ps_gather_data"
        call = BuiltinCall(words[0], [*words[1:]], self.host, self.variables, self._acts)
        try:
            await builtins.named(call.name)(call)
        except Failure as failure:
            return failure
        except BadInput as error:
            if call.name.startswith("check_"):
                return call.die(Message(f"Syntax error:  {error}", _SYNTAX_ERROR), code="nhc-syntax")
            call.status = 1
        except Hung:
            raise TimeoutError from None
        except (Unreadable, OSError) as error:
            detail = next((each for each in error.args if isinstance(each, Message)), str(error))
            result.unknowns.append(from_builtin(call.name, detail, getattr(error, "strerror", None) or "cannot tell"))
        finally:
            result.warnings += call.warnings
            result.status = call.status
            result.subject = call.subject if call.name.startswith("check_") else result.subject
            for note in call.notes:
                self.output(f"{note}\n")
        return None
