"""Aliases, writes, liveness and outputs."""
