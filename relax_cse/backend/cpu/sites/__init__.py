"""For each kind of call, the sizes and operands that its kernel is written from."""
