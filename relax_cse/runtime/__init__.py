"""Loads a library and runs it, with NumPy and `tvm_ffi` alone.

A bundle holds a copy of this folder and of `artifact`, under another name. So their imports are
relative, and reach no further than `support/errors.py` and `support/arguments.py`.
"""

from . import native  # noqa: F401  (checks `tvm_ffi` before anything relies on it)
