"""Which values are equal."""
