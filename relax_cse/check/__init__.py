"""Holds a library to the model file that it was built from."""
