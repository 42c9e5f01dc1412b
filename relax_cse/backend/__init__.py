"""Builds modules for a CPU or a GPU, and compares two modules by running them."""
