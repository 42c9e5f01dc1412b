"""Starts the `relax-cse` command.

It stands apart because importing `relax_cse` loads TVM, for which `--help` must not wait, and
which only the supervised child may load.
"""
