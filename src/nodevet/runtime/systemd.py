"""Readiness and the watchdog, as in sd_notify(3)."""

import asyncio
import contextlib
import os
import socket
import time
from collections.abc import AsyncIterable

from nodevet.model import Verdict


class SystemdNotifier:
    """Tells systemd how the service is doing. It does nothing unless systemd started us."""

    def __init__(self) -> None:
        # Taken out of the environment, so that a site's script can't speak for us.
        address, interval, pid = (
            os.environ.pop(name, "") for name in ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")
        )
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._watchdog = int(interval) / 1e6 if interval.isdecimal() and pid in ("", str(os.getpid())) else 0

    def notify(self, message: str) -> None:
        if self._address:
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.sendto(message.encode(), socket.MSG_DONTWAIT, self._address)

    def reloading(self) -> None:
        self.notify(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")

    async def feed_watchdog(self) -> None:
        while self._watchdog:
            self.notify("WATCHDOG=1")
            await asyncio.sleep(self._watchdog / 3)

    async def show_status(self, verdicts: AsyncIterable[Verdict]) -> None:
        if self._address:
            async for verdict in verdicts:
                self.notify(f"STATUS={verdict.state}{verdict.reason and ': '}{verdict.reason}")
