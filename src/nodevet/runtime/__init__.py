"""Plumbing that every layer shares: child processes, threads, retries, rate limits, atomic files and text."""
