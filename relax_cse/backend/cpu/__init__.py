"""Kernels for CPUs. Start at `select.py`, which says which operator gets which generated kernel.

`sites` works out a kernel's operands from the graph, and `kernels` writes its loops. Every other
kernel keeps TVM's own loops, to which `schedule.py` gives vectors and threads.
"""
