"""Reads the kernel's lists of CPUs and of NUMA nodes."""


def parse_list(text: str) -> set[int]:
    """The numbers in a list such as `0-3,8`. There are none if the text is no such list."""
    try:
        spans = [span.split("-") for span in text.split(",")]
        return {number for span in spans for number in range(int(span[0]), int(span[-1]) + 1)}
    except ValueError:
        return set()
