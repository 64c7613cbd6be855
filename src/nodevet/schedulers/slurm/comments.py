"""The node's Comment, in which observe mode says what it would do. A comment of the site's is left alone."""

from nodevet.model import State, Verdict, one_line

PREFIX = "nodevet would drain:"


def of_verdict(verdict: Verdict) -> str:
    """The comment that the node should have, or an empty one if observe mode holds nothing back."""
    faults = verdict.observed_faults
    if verdict.would_be is not State.UNHEALTHY or not faults:
        return ""
    return f"{PREFIX} " + one_line(f"{faults[0].check}: {faults[0].message}".replace('"', "'"), 180)


def changes(shown: str, wanted: str) -> tuple[str, ...]:
    """The arguments of `scontrol update` that make the comment the `wanted` one, if that is up to us."""
    ours = shown.startswith(PREFIX)
    return (f"comment={wanted}",) if (ours or not shown) and cause_of(shown) != cause_of(wanted) else ()


def cause_of(comment: str) -> list[str]:
    """The comment without its message, whose figures change with every round."""
    return comment.split(":")[:2]
