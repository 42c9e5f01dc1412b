"""The `relax-cse` command. `main`, `parser`, `supervisor` and `errors` do not load TVM."""
