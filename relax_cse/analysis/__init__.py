"""What is known about a program: facts about ops, effects, and equal values."""
