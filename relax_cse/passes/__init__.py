"""The passes, one to a file, and the record of what they decide."""
