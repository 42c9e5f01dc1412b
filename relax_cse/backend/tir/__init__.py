"""Reads and mends TVM's kernels, for any target."""
