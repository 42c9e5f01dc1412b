"""Rewrites of the graph that pay only under our own build."""
