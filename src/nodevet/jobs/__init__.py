"""What every scheduler's guard shares: one `Job`, one `Gate`, one fallback and one worker supervisor.

`job`, `answers`, `gate`, `process` and `run` load for every job, so they import next to nothing.
"""
