"""Runs a built library, by the names of its inputs."""
