"""One health verdict for each node of a GPU or HPC cluster."""

# Every job gate imports this file, so it imports nothing.
__version__ = "0.2.0"
