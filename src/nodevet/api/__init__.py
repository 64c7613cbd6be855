"""The agent's protocols, and their clients. The job gates import this package, so it imports nothing."""
