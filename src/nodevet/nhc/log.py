"""Writes the messages of `nodevet nhc` to the log, standard output and syslog, as NHC does."""

import contextlib
import os
import re
import sys
import syslog

from nodevet.errors import BadInput
from nodevet.model import one_line
from nodevet.nhc.call import Variables


class BadLogFile(BadInput):
    exit_status = 1


class NhcLog:
    def __init__(self, variables: Variables) -> None:
        self._variables = variables
        self._descriptor = sys.stdout.fileno()

    def open(self) -> None:
        """Opens `LOGFILE`: a path, `-`, or a plain redirection such as `>>/var/log/nhc.log 2>&1`."""
        where = self._variables.get("LOGFILE").strip()
        if where == "-":
            return
        if not (found := re.fullmatch(r"(?:[&1]?(>>?)&?\s*([^\s&]+)(?:\s+2>>?\s*\S+)?|([^>|].*))", where)):
            raise BadLogFile(f"LOGFILE must be a path, -, or a redirection to a file, and not {where!r}")
        path, how = found[2] or found[3], os.O_TRUNC if found[1] == ">" else os.O_APPEND
        try:
            self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | how, 0o640)  # it quotes users' command lines
        except OSError as error:
            raise BadLogFile(f"cannot write the log {path}: {error.strerror}; use -l - for the terminal") from None

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError):  # a full disk must not hide the verdict
            os.write(self._descriptor, text.encode(errors="replace"))

    def info(self, line: str, only_if: str = "") -> None:
        if not self._variables.is_on("SILENT") and (not only_if or self._variables.is_on(only_if)):
            self.write(f"{one_line(line, 4000)}\n")

    def error(self, message: str) -> None:
        line = f"ERROR:  {self._variables.get('NAME')}:  {message}"
        self.info(line)
        self.syslog(message)
        is_sensor = self._variables.get("NHC_RM") == "sge"  # standard output is then Grid Engine's
        if self._descriptor != sys.stdout.fileno() and not is_sensor and not self._variables.is_on("SILENT"):
            with contextlib.suppress(OSError):
                os.write(sys.stdout.fileno(), f"{one_line(line, 4000)}\n".encode(errors="replace"))

    def warning(self, message: str) -> None:
        self.info(f"WARNING:  {self._variables.get('NAME')}:  {message}")

    def syslog(self, message: str) -> None:
        syslog.openlog(one_line(self._variables.get("NAME")), syslog.LOG_PID, syslog.LOG_DAEMON)
        syslog.syslog(syslog.LOG_ERR, one_line(message, 4000))
