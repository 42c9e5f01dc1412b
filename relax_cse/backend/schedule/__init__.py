"""Turns the plain loops of a kernel into fast ones."""
