"""The probe of the kernel's clock. It runs in the probe child."""

import os


def clock_error() -> int:
    """The bound on the clock's error in microseconds."""
    import ctypes

    timex = (ctypes.c_long * 64)()  # modes, offset, freq, maxerror, ...; with no mode set, nothing is changed
    if ctypes.CDLL(None, use_errno=True).adjtimex(timex) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), "adjtimex")
    return int(timex[3])  # STA_UNSYNC is no guide: chrony leaves it set without `rtcsync`
