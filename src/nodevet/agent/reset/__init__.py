"""Resets one GPU: finds who holds it, stops the usual clients, runs the reset, and starts the clients again."""
