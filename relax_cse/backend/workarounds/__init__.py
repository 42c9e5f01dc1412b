"""Keeps well-formed programs away from the faults that `ops/faults.py` names."""
