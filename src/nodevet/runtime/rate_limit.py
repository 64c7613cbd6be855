"""A token bucket, for whatever may happen in a burst and then only at a steady rate."""

import asyncio
import math


class TokenBucket:
    """Holds up to `burst` tokens, and gains one `every` so many seconds. `now` is a monotonic time."""

    def __init__(self, burst: float, every: float) -> None:
        self._every = every
        self._capacity = burst * every
        self._full_at = -math.inf

    def take(self, now: float, tokens: float = 1, max_wait: float = math.inf) -> float:
        """Takes tokens, on credit if need be, and returns the seconds to wait. The debt stops at `max_wait`."""
        self._full_at = min(max(self._full_at, now) + tokens * self._every, now + self._capacity + max_wait)
        return max(0, self._full_at - self._capacity - now)

    def try_take(self, now: float) -> bool:
        """Takes a token if there is one."""
        if self._full_at + self._every > now + self._capacity:
            return False
        self.take(now)
        return True

    def is_full(self, now: float) -> bool:
        return self._full_at <= now

    async def wait(self, tokens: float = 1) -> None:
        """Takes tokens, and sleeps until they are paid for."""
        if seconds := self.take(asyncio.get_running_loop().time(), tokens):
            await asyncio.sleep(seconds)
