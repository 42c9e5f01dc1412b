"""What is known about a program: its types, constants, costs, effects and equal values."""
