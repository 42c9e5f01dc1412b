"""Kernels for CPUs, written out as loops around one tile of registers.

Schedule primitives cannot say a running softmax, or a ragged edge of symbolic size without padding
it. So the kernels that take most of a model's time are generated, and `schedule` does the rest.
"""
