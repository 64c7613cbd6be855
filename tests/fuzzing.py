"""Seeded property tests. `FUZZ=100 pytest tests/fuzz` tries a hundred times as many inputs, and fresh ones."""

import contextlib
import os
import time

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from nodevet.errors import BadInput

_TIMES = int(os.environ.get("FUZZ", 0))
ODD = [*" \t\r\n\0\xa0\ufeff\x1b\u2028é²٣İ", "0", "-1", "08", "1e999", "nan", "9" * 20, "9" * 5000]


def seeded(examples):
    count = examples * (_TIMES or 1)
    return settings(
        max_examples=count, derandomize=not _TIMES, database=None, deadline=None, suppress_health_check=HealthCheck
    )


def pieces(words):
    return st.sampled_from(words) | st.sampled_from(words + ODD)


def soup(words, most=8):
    """Text made of a format's own words, which gets much further into a parser than noise does."""
    return st.lists(pieces(words), max_size=most).map("".join)


@st.composite
def damaged(draw, samples, words=()):
    """A good sample, with a few stretches replaced."""
    text = draw(st.sampled_from(samples))
    for _ in range(draw(st.integers(0, 3))):
        at = draw(st.integers(0, len(text)))
        text = text[:at] + draw(pieces(["", *words])) + text[at + draw(st.integers(0, 4)) :]
    return text


def tried(parse, *args, refusal=BadInput):
    """None if it is refused. Any other exception fails the test."""
    with contextlib.suppress(refusal):
        return parse(*args)
    return None


def slow(parse, heads, units, refusal=BadInput):
    """The (head, unit) whose 16 KiB of repeats take far longer than a linear parser needs, in CPU time."""

    def seconds(text):
        began = time.thread_time()
        tried(parse, text, refusal=refusal)
        return time.thread_time() - began

    return [(h, u) for h in heads for u in units if seconds(h + u * (16384 // len(u)) + "?") > 0.4]
