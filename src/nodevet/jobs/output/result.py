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
        match self.culprit:
            case Culprit.NODE:
                verdict = f"{', '.join(self.nodes)} {'are' if self.nodes[1:] else 'is'} at fault"
            case Culprit.SHARED:
                verdict = "something that the nodes share is at fault"
            case Culprit.JOB:
                verdict = "the job is at fault"
            case _:
                verdict = "cannot tell whose fault it was"
        return f"{verdict}: {self.reason}"
