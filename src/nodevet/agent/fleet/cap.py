"""Asks the hub whether the node may go out, follows its answer, and decides alone when there is none."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from functools import partial

from nodevet.agent.ledger import Ledger
from nodevet.api.v1 import hub_pb2 as pb
from nodevet.model import Verdict, one_line
from nodevet.policy import cap
from nodevet.policy.record import CapStage
from nodevet.runtime.waiting import set_or_after

MOST_PATIENCE = 15.0  # seconds that a capped node stays in service with no word from the hub


def _claim_of(verdict: Verdict) -> set[tuple[str, str, str]]:
    """The faults that the hub's answer to this verdict is about."""
    return {(f.check, f.subject, f.code) for f in verdict.faults if f.cappable and (f.capped or f.stops_work)}


def _has_capped(verdict: Verdict) -> bool:
    return any(fault.capped for fault in verdict.faults)


class CapFollower:
    """The part of the link that keeps the record's `cap` true to what the hub says."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._question = ledger.cap_question
        self._heard = asyncio.get_running_loop().time()  # a restart is not the hub's silence
        self._is_stale = False  # the hub has said that its answer has changed

    @property
    def is_urgent(self) -> bool:
        """Whether the node goes out unless the hub is reached soon."""
        return self._ledger.record.cap.keeps_in

    async def pause(self, seconds: float) -> None:
        """Waits between two tries to connect: for this long, but only briefly once it is urgent."""
        loop = asyncio.get_running_loop()
        if self._ledger.record.cap.patience and _claim_of(self._ledger.for_hub):  # the hub may bring it back in
            seconds = min(seconds, random.uniform(0.5, 4))
        end = loop.time() + seconds
        while not self.is_urgent and loop.time() < end:
            await set_or_after(self._question.next_change(), end - loop.time())
        await asyncio.sleep(min(end - loop.time(), random.uniform(0.05, 0.25 if self._question.is_open else 1)))

    def note_welcome(self, welcome: pb.Welcome) -> None:
        patience = min(MOST_PATIENCE, max(welcome.silent_after, cap.ASK_FOR)) if welcome.caps else 0.0
        if patience != self._ledger.record.cap.patience:
            self._ledger.apply_soon(partial(cap.announce, patience=patience))

    def note_stale(self) -> None:
        self._is_stale = True
        self._question.signal_change()

    def note_answer(self, sent: Verdict, answer: pb.HubMessage) -> None:
        """Follows the hub's answer to a message that it got when `sent` was the verdict that it knew."""
        ledger = self._ledger
        if not _claim_of(sent) & _claim_of(ledger.for_hub) or (self._question.is_open and not _has_capped(sent)):
            return
        state = ledger.record.cap
        if answer.trouble:  # it can't count, and that may pass
            if state.stage is CapStage.ASKING:
                ledger.apply_soon(partial(cap.let_out, why="the hub cannot use its database"))
        elif reason := one_line(answer.capped):
            self._heard = asyncio.get_running_loop().time()
            if reason != state.reason:
                ledger.apply_soon(partial(cap.keep_in, reason=reason))
            ledger.confirm_last_verdict()
        elif state.keeps_in:
            ledger.apply_soon(partial(cap.let_out, why="the hub lets it go out"))

    async def ask(self, request: Callable[[], Awaitable[pb.HubMessage]], heartbeat: float) -> None:
        """Keeps asking on one stream while the node has a fault that may be capped. `request` sends the verdict."""
        ledger, loop = self._ledger, asyncio.get_running_loop()
        asked, due = None, 0.0
        while True:
            changed, verdict = self._question.next_change(), ledger.for_hub
            claim, waits = _claim_of(verdict), self._question.is_open and _has_capped(verdict)
            if claim and (claim != asked or waits or self._is_stale or loop.time() >= due):
                asked, self._is_stale = claim, False
                self.note_answer(verdict, await request())
                due = loop.time() + (min(heartbeat, ledger.record.cap.patience / 3) if self.is_urgent else heartbeat)
            else:
                asked = asked if claim else None
                await set_or_after(changed, due - loop.time() if claim else None)

    async def watch(self) -> None:
        """Takes a capped node out once the hub has not answered for too long. It runs until it is cancelled."""
        ledger, loop = self._ledger, asyncio.get_running_loop()
        ledger.begin_asking()
        while True:
            changed, state = self._question.next_change(), ledger.record.cap
            left = self._heard + state.patience - loop.time()
            if state.stage is not CapStage.CAPPED:
                await changed.wait()
            elif left > 0:
                await set_or_after(changed, left)
            else:
                await ledger.apply(partial(cap.let_out, why=f"the hub has not answered for {state.patience:g}s"))
