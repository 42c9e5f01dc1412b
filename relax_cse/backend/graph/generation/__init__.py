"""Chooses the calls that become generated kernels, and brings them into the form for that."""
