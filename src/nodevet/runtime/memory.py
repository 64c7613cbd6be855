"""Gives memory that a process has freed back to the system."""

import ctypes


def release_free_memory() -> None:
    """Returns the free pages inside the heap, which glibc would keep. Start-up leaves about 1 MiB of them."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # only glibc has it
        trim(0)
