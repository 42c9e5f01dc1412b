"""Compares two modules, or a library with its source. Bisects rewrites, and times builds."""
