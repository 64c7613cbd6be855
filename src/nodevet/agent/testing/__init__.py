"""Runs the tests, one at a time, and reports what they found. The idle agent does not load this."""
