"""Asks the nodes of a job that has ended whether they were at fault, through their agents or the hub."""
