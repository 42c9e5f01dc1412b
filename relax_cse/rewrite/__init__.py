"""The rule, the one checked replacement, the driver, and the record of decisions."""
