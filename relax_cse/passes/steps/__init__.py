"""Steps that are no pass by themselves. The recipes in `passes/patterns.py` list them."""
