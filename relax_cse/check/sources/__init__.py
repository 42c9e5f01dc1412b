"""Runs the source of a library, and weighs and traces a difference from it."""
