"""Runs checks, stores faults and serves the API."""
