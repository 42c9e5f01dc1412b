"""Patterns: `terms.py` has their parts, `tracing.py` makes one of a function, `matching.py` finds
it in a program, and `equation.py` joins it to its replacement. `dataflow.py` serves TVM's own.
"""
