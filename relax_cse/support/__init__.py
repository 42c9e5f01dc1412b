"""Plumbing that knows nothing of Relax."""
