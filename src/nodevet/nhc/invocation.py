"""NHC's command line, and the variables that follow from it."""

import getopt
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

from nodevet.errors import BadInput
from nodevet.host.file_probes import find_program
from nodevet.nhc import conf, site
from nodevet.nhc.call import PATH, Variables

USAGE = """\
Usage: nodevet nhc [OPTIONS] [VAR=value...]

  Run an LBNL NHC configuration as NHC does, with its messages and exit statuses.

Options:
  -c FILE   The configuration (CONFFILE). Default: /etc/nhc/NAME.conf.
  -D DIR    Its folder (CONFDIR).
  -n NAME   The context, which names the configuration, the sysconfig file and the log.
  -l LOG    The log (LOGFILE), or - for the terminal. Default: /var/log/NAME.log.
  -t SECS   The limit for the whole run (TIMEOUT). Default: 30.
  -e LINE   Run only this command, and mark nothing.
  -a        Go on after a failure (NHC_CHECK_ALL).
  -f        Accepted, as NHC_CHECK_FORKED.
  -q, -v    Say less (SILENT), or more (VERBOSE).
  -d, -x    Debug (DEBUG); trace the shell.
  --lint    Run nothing, and list the lines that don't do what they seem to.
  --json    With --lint, print JSON.
  -h        Show this."""
_VALUED = {"c": "CONFFILE", "D": "CONFDIR", "e": "EVAL_LINE", "l": "LOGFILE", "n": "NAME", "t": "TIMEOUT"}
_SWITCHES = {"a": "NHC_CHECK_ALL", "d": "DEBUG", "f": "NHC_CHECK_FORKED", "q": "SILENT", "v": "VERBOSE"}
# NHC takes none of these from its environment.
NOT_INHERITED = (*_VALUED.values(), *_SWITCHES.values(), "INCDIR", "HELPERDIR", "RESULTFILE", "NHC_RM", "MAX_SYS_UID")
NOT_INHERITED += ("OFFLINE_NODE", "ONLINE_NODE")


class BadOption(BadInput):
    exit_status = 10


class Invocation(NamedTuple):
    args: Sequence[str]
    values: dict[str, str]  # the variables that its flags set
    words: list[str]  # VAR=value, which is shell
    flags: set[str]

    @classmethod
    def parse(cls, args: Sequence[str], name: str) -> Self:
        try:
            found, words = getopt.gnu_getopt([*args], "aD:c:de:fhl:n:qt:vx", ["lint", "json", "help"])
        except getopt.GetoptError as error:
            raise BadOption(f"{error}; see nodevet nhc -h") from None
        for word in words:
            if not word.partition("=")[0].isidentifier() or "=" not in word:
                raise BadOption(f"{word!r} is not VAR=value; a configuration is named with -c")
        given = {flag.lstrip("-"): value for flag, value in found}
        values = {_VALUED[flag]: value for flag, value in given.items() if flag in _VALUED}
        values |= {_SWITCHES[flag]: "1" for flag in given if flag in _SWITCHES}
        return cls(args, {"NAME": name} | values, words, set(given))

    def paths_to_lint(self) -> tuple[Path, Path]:
        """The configuration and the folder of scripts, as far as they can be told without running any shell."""
        values = self.values | dict(word.split("=", 1) for word in self.words)
        if sysconfig := site.sysconfig(values["NAME"]):
            values = site.plain_values(conf.read(sysconfig)) | values
        folder = Path(values.get("CONFDIR", "/etc/nhc"))
        file = Path(values.get("CONFFILE") or folder / f"{values['NAME']}.conf")
        copied = "CONFDIR" not in values and (file.parent / "scripts").is_dir()  # a site's folder, on somebody's laptop
        return file, Path(values.get("INCDIR") or (file.parent if copied else folder) / "scripts")


def fill_defaults(variables: Variables) -> None:
    get, name = variables.get, variables.get("NAME")
    folder = get("CONFDIR", "/etc/nhc")
    helpers = "/usr/lib/nhc" if os.path.isdir("/usr/lib/nhc") else "/usr/libexec/nhc"
    defaults = dict.fromkeys((*_SWITCHES.values(), "DETACHED_MODE", "DETACHED_MODE_FAIL_NODATA"), "0")
    defaults |= {"CONFDIR": folder, "CONFFILE": f"{folder}/{name}.conf", "INCDIR": f"{folder}/scripts"}
    defaults |= {"HELPERDIR": helpers, "LOGFILE": f"/var/log/{name}.log", "RESULTFILE": f"/var/run/nhc/{name}.status"}
    defaults |= {"TIMEOUT": "30", "MARK_OFFLINE": "1", "NHC_RM": get("NHC_RM") or _find_manager() or ""}
    variables.set({key: get(key, value) for key, value in defaults.items()}, export=True)
    if not get("NHC_RM"):
        variables.set({"MARK_OFFLINE": "0"})
    if not get("TIMEOUT").isdecimal():
        raise BadOption(f"TIMEOUT must be a number of seconds, and not {get('TIMEOUT')!r}")


def _find_manager() -> str | None:
    if os.path.isdir("/var/spool/torque"):
        return "pbs"
    return next((name for program, name in site.MANAGER_BY_PROGRAM.items() if find_program(program, PATH)), None)
