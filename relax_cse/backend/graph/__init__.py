"""Rewrites of the graph that choose its kernels."""
