"""Running passes: in order, verified, and with a report."""
