"""The answer that a job's output gives."""

from nodevet.model import Blame, Culprit


class OutputBlame(Blame, frozen=True, kw_only=True):
    """Whose fault a job's failure was, by its output alone. A job can print anything, so this is never a fault."""

    line: str = ""  # the line that shows it
    line_number: int | None = None  # from 1, counted from where the reading began
    rank: int | None = None  # of the process that printed the line
    timed_out: bool = False  # some ranks gave up waiting for others

    @property
    def sentence(self) -> str:
        return f"{name_culprit(self, ', '.join(self.nodes))}: {self.reason}"


def name_culprit(blame: Blame, nodes: str) -> str:
    """The first words of an answer about a job that may have had several nodes. `nodes` spells those at fault."""
    match blame.culprit:
        case Culprit.NODE:
            return f"{nodes or 'a node'} {'are' if blame.nodes[1:] else 'is'} at fault"
        case Culprit.SHARED:
            return "something that the nodes share is at fault"
        case Culprit.JOB:
            return "the job is at fault"
        case _:
            return "cannot tell whose fault it was"
