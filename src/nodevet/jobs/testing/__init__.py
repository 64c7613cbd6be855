"""Tests the nodes of a job: each alone, then against each other, then in pairs. Only a job that asks loads this."""
