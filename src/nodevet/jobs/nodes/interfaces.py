"""How a job's guard reaches its nodes."""

from collections.abc import Callable, Mapping
from typing import Protocol

from nodevet.config.hosts import fold
from nodevet.jobs.nodes.messages import Answer, Question

Alarm = Callable[[str, str], object]  # takes a node and its fault
MAX_SHOWN = 3


class JobNodes(Protocol):
    """The nodes of a job. Several threads may use them at once."""

    names: list[str]

    def ask(self, question: Question) -> dict[str, Answer]:
        """Asks all at once, and waits. A silent node is left out."""

    def tell(self, question: Question) -> None:
        """Like `ask`, but waits for no other node."""

    def watch(self, alarm: Alarm | None) -> None:
        """From now on, calls `alarm` from another thread when a fault hits the job. None ends that."""

    def silent(self) -> list[str]:
        """The nodes that have stopped answering, while others go on."""

    def own_processes(self) -> set[int]:
        """Our children that reach the nodes, and so must outlive the job."""


def summarize(texts: Mapping[str, str], link: str = ": ") -> str:
    """Puts what several nodes say into one short line, such as `gpu[1-3]: it is broken`."""
    nodes: dict[str, list[str]] = {}
    for node, text in sorted(texts.items()):
        nodes.setdefault(text, []).append(node)
    groups = list(nodes.items())
    parts = [f"{fold(names)}{link}{text}" for text, names in groups[:MAX_SHOWN]]
    if others := [name for _, names in groups[MAX_SHOWN:] for name in names]:
        parts.append(f"also {fold(others)}")
    return "; ".join(parts)
