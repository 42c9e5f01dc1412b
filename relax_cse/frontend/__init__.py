"""Model files in, and modules out."""
