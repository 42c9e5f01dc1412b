"""The arguments that a check calls a function with: the user's, or seeded ones."""
