"""Symbolic sizes, as TVM's expressions: comparing, simplifying and evaluating them."""
